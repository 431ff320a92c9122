"""Calls the API server through the official client's configuration and transport.

Its generated models would cost 20 MiB and most of a second in every reservation pod, so
replies are decoded into our own few fields instead.
"""

import asyncio
import contextlib
import functools
import logging
import os
import random
import ssl
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, TypeVar, cast
from urllib.parse import quote

import msgspec
import tenacity

from mps_agent import __version__
from mps_agent.k8s.pod import Metadata, Page, Pod, drop_nulls
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.service.deadlines import in_thread
from mps_agent.service.logs import FailureLog
from mps_agent.service.tasks import all_tasks

T = TypeVar("T")
TIMEOUT = (2.0, 5.0)  # to connect, and between bytes
MAX_CALLS = 32  # at once; each has a thread and a connection
MAX_SILENCE = 80  # on a watch, which gets a bookmark about once a minute


class ApiError(AgentError):
    """The API server refused with `status`, or did not answer, and then `status` is None."""

    def __init__(self, message: str, status: int | None = None, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after  # the seconds for which it asks to be left alone


class SilentWatch(ApiError):
    """An open watch has carried nothing for too long, so its connection may be dead."""


@contextlib.contextmanager
def ignoring(*statuses: int) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status not in statuses:
            raise


class _Details(msgspec.Struct, frozen=True, rename="camel"):
    retry_after_seconds: int = 0


class _Status(msgspec.Struct):
    message: str = ""
    code: int = 500
    details: _Details = _Details()


class _WatchEvent(msgspec.Struct):
    type: str
    object: msgspec.Raw


def pod_path(namespace: str, name: str = "") -> str:
    return namespaced("/api/v1", namespace, "pods", name)


class Api:
    """The client's methods block, unless they are coroutines. They raise only AgentError."""

    def __init__(self, kubeconfig: str | None = None, context: str | None = None) -> None:
        self._load = functools.partial(_load_client, kubeconfig, context)
        self._client = self._load()
        self._calls = asyncio.Semaphore(MAX_CALLS)

    async def get(self, path: str, kind: type[T]) -> T | None:
        with ignoring(404):
            return await self.call("GET", path, kind)
        return None

    async def get_pod(self, namespace: str, name: str) -> Pod | None:
        return await self.get(pod_path(namespace, name), Pod)

    async def annotate(
        self, pod: Metadata, annotations: Mapping[str, str | None], if_unchanged: bool = False
    ) -> Pod:
        """Set annotations, or with None remove them, on this very pod and never on a namesake."""
        metadata: dict[str, object] = {"uid": pod.uid, "annotations": dict(annotations)}
        if if_unchanged:
            metadata["resourceVersion"] = pod.resource_version
        path = pod_path(pod.namespace, pod.name)
        return await self.call("PATCH", path, Pod, body={"metadata": metadata})

    async def evict(self, pod: Metadata, dry_run: bool = False) -> None:
        """Evict this very pod, never a namesake. Unlike a deletion, that respects its budget."""
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name, "namespace": pod.namespace},
            "deleteOptions": {"preconditions": {"uid": pod.uid}},
        }
        path = f"{pod_path(pod.namespace, pod.name)}/eviction"
        await self.call("POST", path, bytes, {"dryRun": "All"} if dry_run else {}, eviction)

    async def list_pods(self, path: str = "/api/v1/pods", **query: str) -> Page[Pod]:
        return await self.list_all(path, Pod, **query)

    async def list_all(self, path: str, kind: type[T], **query: str) -> Page[T]:
        items: list[T] = []
        while True:
            page = await self.call("GET", path, Page[kind], query=query)  # type: ignore[valid-type]
            items += page.items
            if not page.metadata.next_page:
                return Page(page.metadata, items)
            query["continue"] = page.metadata.next_page

    def watch(
        self, path: str, kind: type[T], seconds: int, on_open: Callable[[], None], **query: str
    ) -> Iterator[tuple[str, T]]:
        """Yield events and bookmarks for `seconds`."""
        from urllib3.exceptions import ReadTimeoutError

        query |= {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(seconds)}
        silence = min(seconds + 3, MAX_SILENCE)
        with self._open("GET", path, query, None, (TIMEOUT[0], silence)) as response:
            on_open()
            try:
                for line in response:
                    event = _decode(line, _WatchEvent)
                    if event.type == "ERROR":
                        raise _refusal(_decode(event.object, _Status).code, bytes(event.object))
                    yield event.type, _decode(event.object, kind)
            except ReadTimeoutError:
                self._drop_idle_connections()
                raise SilentWatch(f"the watch has been silent for {silence} s") from None

    async def call(
        self,
        method: str,
        path: str,
        reply: type[T],
        query: Mapping[str, str] | None = None,
        body: object = None,
    ) -> T:
        """Make one request, and decode its JSON into `reply`. `bytes` takes the body as it is."""

        def request() -> T:
            with self._open(method, path, query or {}, body, TIMEOUT) as response:
                return cast(T, response.data) if reply is bytes else _decode(response.data, reply)

        def ended(call: "asyncio.Future[T]") -> None:
            self._calls.release()
            if not call.cancelled():
                call.exception()  # the caller may have given up, and then nobody retrieves it

        # A thread cannot be cancelled, so it keeps its place when its caller gives up.
        await self._calls.acquire()
        call = all_tasks.spawn(in_api_thread(request))
        call.add_done_callback(ended)
        return await asyncio.shield(call)

    def _drop_idle_connections(self) -> None:
        """Whatever silenced one connection may have silenced those that wait in the pool."""
        self._client.rest_client.pool_manager.clear()

    @contextlib.contextmanager
    def _open(
        self,
        method: str,
        path: str,
        query: Mapping[str, str],
        body: object,
        timeout: tuple[float, float],
    ) -> Iterator[Any]:
        import urllib3
        from kubernetes.client.exceptions import ApiException

        kind = "merge-patch+json" if method == "PATCH" else "json"
        try:
            request = self._client.param_serialize(
                method,
                path,
                query_params=list(query.items()),
                header_params={"Accept": "application/json", "Content-Type": f"application/{kind}"},
                body=body,
                auth_settings=["BearerToken"],
            )
            response = self._client.call_api(*request, _request_timeout=timeout).response
            with contextlib.closing(response):
                if response.status == 401:
                    with contextlib.suppress(UsageError):
                        self._client = self._load()  # the token may have been rotated
                if response.status >= 300:
                    retry_after = response.headers.get("Retry-After", "")
                    raise _refusal(response.status, response.data, retry_after)
                yield response
        except (urllib3.exceptions.HTTPError, ApiException, OSError, ValueError) as error:
            self._drop_idle_connections()
            raise ApiError(f"no answer from the API server: {_root_cause(error)}") from error


async def in_api_thread(function: Callable[[], T]) -> T:
    """Run a blocking call to the API server. A lack of threads is an outage like any other."""
    try:
        return await in_thread(function)
    except OSError as error:
        raise ApiError(
            "cannot start a thread to call the API server. Check the pod's pids and memory limits."
        ) from error


def _load_client(kubeconfig: str | None, context: str | None) -> Any:
    from kubernetes import client, config

    logging.getLogger("urllib3").setLevel(logging.ERROR)
    settings = client.Configuration()
    path = kubeconfig or os.environ.get("KUBECONFIG")  # the library reads it only at import
    try:
        if "KUBERNETES_SERVICE_HOST" in os.environ and not (path or context):
            config.load_incluster_config(settings)
        else:
            config.load_kube_config(path, context, settings, persist_config=False)
    except Exception as error:  # the loader lets YAML, key and file errors through as they are
        cure = "Run in a pod with a service account token, or set KUBECONFIG."
        if kubeconfig or context:
            cure = "Check --kubeconfig and --context; `kubectl config get-contexts` lists them."
        raise UsageError(
            f"cannot load Kubernetes credentials ({' '.join(str(error).split())})", cure
        ) from error
    settings.retries = False  # callers retry, and say so
    settings.connection_pool_maxsize = MAX_CALLS
    api = client.ApiClient(settings)
    if settings.verify_ssl:
        _accept_older_certificates(api.rest_client.pool_manager.connection_pool_kw)
    api.user_agent = f"mps-agent/{__version__}"
    return api


def _accept_older_certificates(pool: dict[str, Any]) -> None:
    """Verify as kubectl does. From Python 3.13, urllib3 would reject older clusters' CAs."""
    try:
        context = ssl.create_default_context(
            cafile=pool.pop("ca_certs"), cadata=pool.pop("ca_cert_data")
        )
        if certificate := pool.pop("cert_file"):
            context.load_cert_chain(certificate, pool.pop("key_file"))
    except OSError as error:
        raise UsageError(
            f"cannot load the cluster's certificates ({error})", "Check the kubeconfig."
        ) from error
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    pool["ssl_context"] = context


def current_namespace(kubeconfig: str | None, context: str | None) -> str:
    """Return the namespace that kubectl would use."""
    from kubernetes import config

    with contextlib.suppress(Exception):  # `Api` reports a bad file, and a pod has none
        path = kubeconfig or os.environ.get("KUBECONFIG")
        contexts, current = config.list_kube_config_contexts(path)
        chosen = next((each for each in contexts if each["name"] == context), current)
        return str(chosen["context"].get("namespace") or "default")
    return "default"


def namespaced(api: str, namespace: str, resource: str, name: str = "") -> str:
    """Return the path of a namespace's objects of one kind, or of one of them."""
    path = f"{api}/namespaces/{quote(namespace, safe='')}/{resource}"
    return f"{path}/{quote(name, safe='')}" if name else path


def _decode(data: bytes | msgspec.Raw, kind: type[T]) -> T:
    try:
        with contextlib.suppress(msgspec.ValidationError):
            return msgspec.json.decode(data, type=kind)
        # A null, as in a bookmark's pod, is rare enough for the slower way.
        return msgspec.convert(drop_nulls(msgspec.json.decode(data)), kind)
    except ValueError as error:
        raise ApiError(f"cannot read the API server's answer: {error}", 502) from error


def _refusal(status: int, body: bytes, retry_after: str = "") -> ApiError:
    try:
        said = _decode(body, _Status)
    except ApiError:  # a proxy's own page
        said = _Status()
    text = said.message or body[:200].decode(errors="replace").strip()
    seconds = float(retry_after) if retry_after.isdecimal() else said.details.retry_after_seconds
    return ApiError(f"the API server answered {status}: {text}", status, seconds)


def _root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return " ".join(str(error).split()) or type(error).__name__


FIRST_PAUSE = 0.2
MAX_PAUSE_UNANSWERED = 5.0  # an attempt that reaches no server costs it nothing
MAX_PAUSE = 30.0
MAX_RETRY_AFTER = 300.0


def pause_after(error: AgentError, failures: int) -> float:
    """Return the seconds to wait after this many failures in a row, the last being `error`.

    The pause doubles, and is never shorter than the server's Retry-After. The jitter spreads a
    cluster's agents apart.
    """
    status, asked = (error.status, error.retry_after) if isinstance(error, ApiError) else (400, 0)
    longest = MAX_PAUSE if status else MAX_PAUSE_UNANSWERED
    doubled = min(FIRST_PAUSE * 2.0 ** min(failures - 1, 20), longest)
    asked = min(asked, MAX_RETRY_AFTER)
    return max(doubled * random.uniform(0.5, 1), asked * random.uniform(1, 1.25))


def retrying(failure_log: FailureLog) -> tenacity.AsyncRetrying:
    """Return a policy that logs each AgentError, and tries again after its pause."""

    def log_and_pause(attempt: tenacity.RetryCallState) -> float:
        error = attempt.outcome and attempt.outcome.exception()
        assert isinstance(error, AgentError)
        failure_log.failed(error)
        return pause_after(error, attempt.attempt_number)

    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(AgentError), wait=log_and_pause, reraise=True
    )


async def persist(work: Callable[[], Awaitable[T]], failure_log: FailureLog) -> T:
    """Repeat requests until they work, through an outage of any length."""
    async for attempt in retrying(failure_log):
        with attempt:
            result = await work()
    failure_log.worked()
    return result
