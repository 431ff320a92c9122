"""Serves the webhook over HTTPS, with a certificate that follows its files."""

import asyncio
import gc
import ssl
from pathlib import Path

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from mps_agent.k8s.api import Api, ApiError
from mps_agent.model.errors import UsageError
from mps_agent.model.settings import WebhookSettings
from mps_agent.model.text import count, plain
from mps_agent.service import http
from mps_agent.service.deadlines import Changes
from mps_agent.service.lifecycle import Signals
from mps_agent.service.logs import log
from mps_agent.service.tasks import all_tasks
from mps_agent.sources.kai.webhook.decoding import BadReview, read_request
from mps_agent.sources.kai.webhook.review import PATHS, Reviewer


class Certificate:
    """A certificate gives each handshake the newest complete pair."""

    def __init__(self, cert: Path, key: Path) -> None:
        self._cert = cert
        self._key = key
        self._loaded = b""
        self._load()
        self.context = self._current
        # Each handshake switches to the newest pair, so a half-written one is never in use.
        self.context.sni_callback = lambda peer, *_: setattr(peer, "context", self._current)

    async def reload(self) -> None:
        if self._load():
            log.info("loaded a new certificate")

    def _load(self) -> bool:
        try:
            content = self._cert.read_bytes() + self._key.read_bytes()
            if content and content == self._loaded:
                return False
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.minimum_version = ssl.TLSVersion.TLSv1_2
            context.load_cert_chain(self._cert, self._key, password="")
        except OSError as error:
            raise UsageError(
                f"cannot use the certificate {self._cert} with the key {self._key}: "
                f"{error.strerror}",
                "Give a matching, unencrypted PEM pair.",
            ) from error
        self._current = context
        self._loaded = content
        return True


MAX_REVIEW_BYTES = 4 << 20  # two copies of the largest pod that etcd stores
MAX_CONNECTIONS = 128
ORDINARY_BYTES = 64 << 10  # so many of these fit in memory at once, also when they are parsed
DEADLINE_SHARE = 0.8  # of the API server's timeout, so that our answer reaches it in time
SEND_WITHIN = 0.5  # after that


class ReviewEndpoint:
    """The endpoint turns HTTP requests into reviews. Large ones take turns, to bound the memory."""

    def __init__(self, reviewer: Reviewer, deadline: float) -> None:
        self.deadline = deadline
        self._reviewer = reviewer
        self._large_turn = asyncio.Lock()
        self.in_flight = 0
        self.changes = Changes()

    async def mutate(self, call: web.Request) -> web.Response:
        deadline = asyncio.get_running_loop().time() + self.deadline
        self.in_flight += 1
        try:
            if call.content_length is not None and call.content_length <= ORDINARY_BYTES:
                return await self._respond(call, deadline)
            return await self._respond_in_turn(call, deadline)
        finally:
            self.in_flight -= 1
            self.changes.announce()

    async def _respond_in_turn(self, call: web.Request, deadline: float) -> web.Response:
        """Keep the turn until the answer has left, since that is as large as the review."""
        async with self._large_turn:
            response = await self._respond(call, deadline)
            gc.collect()  # jsonpatch leaves the pod in a cycle, and the next would come on top
            response.force_close()  # or aiohttp would keep the body until the next request
            try:
                async with asyncio.timeout_at(deadline + SEND_WITHIN):
                    await response.prepare(call)
                    await response.write_eof()
            except OSError:  # the peer has gone, or does not read
                if call.transport:
                    call.transport.abort()
        return response

    async def _respond(self, call: web.Request, deadline: float) -> web.Response:
        request = None
        try:
            async with asyncio.timeout_at(deadline):
                await asyncio.sleep(0)  # a review that has waited too long is not parsed
                request = read_request(await _read_body(call))
                with http.busy(call):  # only now, or slow senders could lock others out
                    answer = await self._reviewer.answer(request, call.path)
            return web.Response(body=msgspec.json.encode(answer), content_type="application/json")
        except BadReview as error:
            return _error(error.status, str(error))
        except (ApiError, TimeoutError) as error:
            if request:
                self._reviewer.count(request, "unavailable")
            return _error(503, str(error) or "the review took too long")
        except Exception:
            log.exception("internal error while answering a review")
            if request:
                self._reviewer.count(request, "error")
            return _error(500, "mps-agent has a bug. Report it, with the webhook's log.")


async def _read_body(call: web.Request) -> bytes:
    try:
        return await call.read()
    except web.HTTPRequestEntityTooLarge:
        raise BadReview(413, f"the review is larger than {MAX_REVIEW_BYTES} bytes") from None
    except (OSError, web.RequestPayloadError, HttpProcessingError) as error:
        raise BadReview(400, f"the review did not arrive whole: {error}") from None


def _error(status: int, message: str) -> web.Response:
    log.warning("answered a review with %d: %s", status, message)
    return web.json_response({"message": plain(message), "code": status}, status=status)


def application(endpoint: ReviewEndpoint) -> web.Application:
    async def healthy(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    app = web.Application(client_max_size=MAX_REVIEW_BYTES)
    app.add_routes([web.post(path, endpoint.mutate) for path in PATHS])
    app.add_routes([web.get(path, healthy) for path in ("/healthz", "/readyz")])
    return app


async def serve_webhook(settings: WebhookSettings, signals: Signals) -> None:
    tasks = all_tasks.branch()
    certificate = Certificate(settings.tls_cert, settings.tls_key)
    reviewer = Reviewer(settings, Api())
    if settings.metrics_port:
        routes = {http.ANY_PATH: http.metrics_handler(reviewer.admissions)}
        http.serve_routes(routes, settings.address, settings.metrics_port, tasks)
    endpoint = ReviewEndpoint(reviewer, settings.review_timeout * DEADLINE_SHARE)
    tasks.every("reloading the certificate", 1, certificate.reload)
    gc.freeze()  # so that collecting after a large review passes over all that was imported
    with http.listen(settings.address, settings.port) as listener:
        log.info("serving admission reviews on port %d", settings.port)
        app = application(endpoint)
        await signals.race(http.serve(app, listener, MAX_CONNECTIONS, certificate.context))
    log.info("stopping, after %s in flight", count(endpoint.in_flight, "review"))
    await endpoint.changes.until(lambda: not endpoint.in_flight, endpoint.deadline)
    log.info("stopped")
