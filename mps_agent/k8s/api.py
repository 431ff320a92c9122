"""This module calls the API server through the official client's configuration and transport.

Its generated models would cost 20 MiB and most of a second in every reservation pod, so
replies are decoded into our own few fields instead.
"""

import contextlib
import logging
import os
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec
import tenacity

from mps_agent import __version__
from mps_agent.k8s.pod import Pod, PodList
from mps_agent.linux.logs import FailureLog
from mps_agent.linux.waiting import in_thread
from mps_agent.model.errors import AgentError, UsageError

T = TypeVar("T")
TIMEOUT = (2.0, 5.0)  # to connect, and between bytes
MAX_PAUSE = 5.0


class ApiError(AgentError):
    """The API server refused with `status`, or did not answer, and then `status` is None."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class _WatchEvent(msgspec.Struct):
    type: str
    object: msgspec.Raw


def pod_path(namespace: str, name: str = "") -> str:
    path = f"/api/v1/namespaces/{quote(namespace, safe='')}/pods"
    return f"{path}/{quote(name, safe='')}" if name else path


class Api:
    """This client's methods block, unless they are coroutines. They raise only AgentError."""

    def __init__(self) -> None:
        self._client = _load_client()

    async def get_pod(self, namespace: str, name: str) -> Pod | None:
        try:
            return await self.call("GET", pod_path(namespace, name), Pod)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def list_pods(self, path: str = "/api/v1/pods", **query: str) -> PodList:
        pods: list[Pod] = []
        while True:
            page = await self.call("GET", path, PodList, query=query)
            pods += page.items
            if not page.metadata.next_page:
                return PodList(page.metadata, pods)
            query["continue"] = page.metadata.next_page

    def watch_pods(self, seconds: int, **query: str) -> Iterator[tuple[str, Pod]]:
        """Yield pod events for `seconds`. A longer silence means a dead connection."""
        query |= {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(seconds)}
        with self._open("GET", "/api/v1/pods", query, None, (TIMEOUT[0], seconds + 3)) as response:
            for line in response:
                event = msgspec.json.decode(line, type=_WatchEvent)
                if event.type == "ERROR":
                    code = msgspec.json.decode(event.object).get("code", 500)
                    raise ApiError(_message(code, bytes(event.object)), code)
                yield event.type, msgspec.json.decode(event.object, type=Pod)

    async def call(
        self,
        method: str,
        path: str,
        reply: type[T],
        query: Mapping[str, str] | None = None,
        body: object = None,
    ) -> T:
        def request() -> T:
            with self._open(method, path, query or {}, body, TIMEOUT) as response:
                return msgspec.json.decode(response.data, type=reply)

        return await in_thread(request)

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
                        self._client = _load_client()  # the token may have been rotated
                if response.status >= 300:
                    raise ApiError(_message(response.status, response.data), response.status)
                yield response
        except (urllib3.exceptions.HTTPError, ApiException, OSError, ValueError) as error:
            raise ApiError(f"no answer from the API server: {_root_cause(error)}") from error


def _load_client() -> Any:
    from kubernetes import client, config

    logging.getLogger("urllib3").setLevel(logging.ERROR)
    settings = client.Configuration()
    try:
        if "KUBERNETES_SERVICE_HOST" in os.environ and not os.environ.get("KUBECONFIG"):
            config.load_incluster_config(settings)
        else:
            config.load_kube_config(client_configuration=settings, persist_config=False)
    except Exception as error:  # the loader lets YAML, key and file errors through as they are
        raise UsageError(
            f"cannot load Kubernetes credentials ({' '.join(str(error).split())}). "
            "Run in a pod with a service account token, or set KUBECONFIG."
        ) from error
    settings.retries = False  # callers retry, and say so
    settings.connection_pool_maxsize = 16
    api = client.ApiClient(settings)
    api.user_agent = f"mps-agent/{__version__}"
    return api


def _message(status: int, body: bytes) -> str:
    try:
        text = str(msgspec.json.decode(body)["message"])
    except (ValueError, KeyError, TypeError):
        text = body[:200].decode(errors="replace").strip()
    return f"the API server answered {status}: {text}"


def _root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return " ".join(str(error).split()) or type(error).__name__


def log_retry(failure_log: FailureLog) -> Callable[[tenacity.RetryCallState], None]:
    return lambda attempt: failure_log.failed(attempt.outcome and attempt.outcome.exception())


async def persist(work: Callable[[], Awaitable[T]], failure_log: FailureLog) -> T:
    """Ride out an outage of any length. The jitter spreads a cluster's agents apart."""
    async for attempt in tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(ApiError),
        wait=tenacity.wait_random_exponential(0.1, MAX_PAUSE),
        before_sleep=log_retry(failure_log),
    ):
        with attempt:
            result = await work()
    failure_log.worked()
    return result
