"""The webhook's HTTPS server: bad reviews, new certificates and its end."""

import contextlib
import json

from mps_agent.sources.kai.webhook.server import MAX_REVIEW_BYTES
from tests.testbed.cluster import certificate
from tests.testbed.webhook import Webhook, review
from tests.webhook.pods import mps_pod


def test_bad_reviews_get_an_error_and_the_server_goes_on(installed):
    webhook = installed.webhook
    malformed = mps_pod(spec={"containers": [{"name": "main", "env": [5]}]})
    for body in ("", "{", "[]", "{}", b"\xff", "[" * 10**5, review({"spec": 5}), review(malformed)):
        status, text = webhook.request("POST", "/mutate", body)
        assert status == 400
        assert "not an AdmissionReview" in text
    assert webhook.request("POST", "/mutate", " " * (MAX_REVIEW_BYTES + 1))[0] == 413
    assert webhook.request("POST", "/mutate", iter([b" " * (MAX_REVIEW_BYTES + 1)]))[0] == 413
    assert json.loads(webhook.request("POST", "/mutate", review(mps_pod()))[1])["response"]["patch"]
    assert "Traceback" not in webhook.process.output


def test_certificate_reload_and_graceful_shutdown(installed, sim):
    webhook = Webhook(sim, installed.api, installed.objects)
    webhook.key.write_text("half written")
    webhook.process.says("reloading the certificate fails")
    assert webhook.request("GET", "/healthz")[0] == 200
    certificate(sim.dir, "webhook")
    webhook.process.says("loaded a new certificate")
    assert webhook.request("GET", "/readyz")[0] == 200

    with contextlib.closing(webhook.connect()) as connection:
        body = review(mps_pod()).encode()
        connection.request("POST", "/mutate", body[:10], {"Content-Length": len(body)})
        webhook.request("GET", "/healthz")
        webhook.process.terminate()
        webhook.process.says("stopping")
        connection.send(body[10:])
        assert connection.getresponse().status == 200
    assert webhook.process.wait(30) == 0
