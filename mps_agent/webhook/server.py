"""This module serves the webhook over HTTPS."""

import asyncio

import msgspec
from aiohttp import web

from mps_agent.k8s.api import Api, ApiError
from mps_agent.linux.logs import log
from mps_agent.linux.service import Signals
from mps_agent.linux.tasks import Tasks
from mps_agent.linux.waiting import within
from mps_agent.model.errors import AgentError
from mps_agent.model.text import count, plain
from mps_agent.settings import WebhookSettings
from mps_agent.supervisor.metrics import serve_metrics
from mps_agent.webhook.reservation import resource_limits
from mps_agent.webhook.review import Review, Reviewer
from mps_agent.webhook.tls import Certificate

MAX_REVIEW_BYTES = 4 << 20  # two copies of the largest pod that etcd stores
DEADLINE = 4.0  # within the chart's timeoutSeconds


def _error(status: int, message: str) -> web.Response:
    log.warning("answered a review with %d: %s", status, message)
    return web.json_response({"message": plain(message), "code": status}, status=status)


def application(reviewer: Reviewer, in_flight: set["asyncio.Future[None]"]) -> web.Application:
    async def mutate(request: web.Request) -> web.Response:
        in_flight.add(answered := asyncio.get_running_loop().create_future())
        try:
            return await decide(request)
        finally:
            in_flight.remove(answered)
            answered.set_result(None)

    async def decide(request: web.Request) -> web.Response:
        too_large = f"the review is larger than {MAX_REVIEW_BYTES} bytes"
        if (request.content_length or 0) > MAX_REVIEW_BYTES:
            return _error(413, too_large)
        try:
            async with asyncio.timeout(DEADLINE):
                review = msgspec.json.decode(await request.read(), type=Review)
                answer = await reviewer.answer(review.request, request.path.endswith("/required"))
        except web.HTTPRequestEntityTooLarge:
            return _error(413, too_large)
        except (ApiError, TimeoutError) as error:
            return _error(503, str(error) or "the review took too long")
        # The pod's lists are edited as they came, so any of these can mean a malformed one.
        except (ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
            return _error(400, f"this is not an AdmissionReview of a pod: {error}")
        return web.Response(body=msgspec.json.encode(answer), content_type="application/json")

    async def healthy(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    app = web.Application(client_max_size=MAX_REVIEW_BYTES)
    app.add_routes([web.post(path, mutate) for path in ("/mutate", "/mutate/required")])
    app.add_routes([web.get(path, healthy) for path in ("/healthz", "/readyz")])
    return app


async def serve_webhook(settings: WebhookSettings, signals: Signals) -> None:
    resource_limits(settings)
    address = settings.address
    port = settings.port
    tasks = Tasks()
    certificate = Certificate(settings.tls_cert, settings.tls_key)
    in_flight: set[asyncio.Future[None]] = set()
    reviewer = Reviewer(settings, Api())
    if settings.metrics_port:
        serve_metrics(reviewer.admissions, address, settings.metrics_port, tasks)
    app = application(reviewer, in_flight)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    site = web.TCPSite(runner, address, port, ssl_context=certificate.context)
    try:
        await site.start()
    except OSError as error:
        raise AgentError(f"cannot listen on port {port}: {error.strerror}.") from error
    tasks.keep("reloading the certificate", certificate.follow)
    log.info("serving admission reviews on port %d", port)
    await signals.until_stopped()
    await site.stop()
    log.info("stopping, after %s in flight", count(len(in_flight), "review"))
    await within(DEADLINE, list(in_flight))  # aiohttp's own shutdown stops reading their bodies
    await runner.cleanup()
    log.info("stopped")
