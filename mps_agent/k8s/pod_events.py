"""Posts Events on pods, in the background and never so many that they hurt."""

import os
from collections import deque
from datetime import UTC, datetime

import tenacity

from mps_agent.k8s.api import Api, ApiError, namespaced, retrying
from mps_agent.k8s.pod import Metadata, Pod, PodEvent
from mps_agent.linux.clock import clock
from mps_agent.model.text import plain
from mps_agent.service.logs import FailureLog, log
from mps_agent.service.tasks import all_tasks

REPEAT_AFTER = 60.0
KEPT_FOR = 3600.0  # the API server's default
BURST = 100  # in any REPEAT_AFTER, over all pods
PER_SUBJECT = 3  # of one reason on one pod, however the message varies


class PodEvents:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._posted_at: deque[float] = deque(maxlen=BURST)
        # By pod and reason: the messages that were posted, and until when each holds others back.
        self._recent: dict[tuple[str, str], dict[str, float]] = {}
        self._posting = all_tasks.branch()
        self._failure_log = FailureLog(log, "posting an Event")

    def post(
        self, pod: Metadata, reason: str, message: str, warning: bool = True, once: bool = False
    ) -> bool:
        """Post an Event, and return False if it was held back.

        With `once`, the pod gets no other of this reason for as long as Kubernetes keeps it.
        """
        now = clock()
        # Keep nothing large while the Event waits: a review's pod has not been validated.
        pod = Metadata(pod.name[:253], pod.namespace[:253], pod.uid[:253])
        message = plain(message)
        subject = pod.uid or f"{pod.namespace}/{pod.name}", reason
        alike = {said: end for said, end in self._recent.get(subject, {}).items() if now < end}
        in_a_burst = len(self._posted_at) == BURST and now < self._posted_at[0] + REPEAT_AFTER
        if in_a_burst or message in alike or len(alike) >= (1 if once else PER_SUBJECT):
            return False
        self._recent = {key: each for key, each in self._recent.items() if now < max(each.values())}
        self._recent[subject] = alike | {message: now + (KEPT_FOR if once else REPEAT_AFTER)}
        self._posted_at.append(now)
        self._posting.once("posting an Event", self._send(pod, reason, message, warning))
        return True

    async def _send(self, pod: Metadata, reason: str, message: str, warning: bool) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        about = {"namespace": pod.namespace, "name": pod.name, "uid": pod.uid}
        event = {
            # Named here, so that a retry cannot post it twice.
            "metadata": {"name": f"{pod.name[:200].rstrip('.-')}.{os.urandom(8).hex()}"},
            "involvedObject": {"apiVersion": "v1", "kind": "Pod", **about},
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": message,
            "source": {"component": "mps-agent"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        path = namespaced("/api/v1", pod.namespace, "events")
        try:
            await retrying(self._failure_log).copy(
                retry=tenacity.retry_if_exception(_may_pass),
                stop=tenacity.stop_before_delay(2 * REPEAT_AFTER),
            )(self._api.call, "POST", path, Pod, body=event)
        except ApiError as error:
            if error.status != 409:
                self._failure_log.failed(error)
        else:
            self._failure_log.worked()


def _may_pass(error: BaseException) -> bool:
    return isinstance(error, ApiError) and (error.status or 500) in (401, 429, 500, 502, 503, 504)


async def warnings(api: Api, namespace: str, pod_uid: str | None = None) -> list[PodEvent]:
    """Return the warnings of one pod or of a whole namespace, oldest first."""
    selector = "type=Warning" + (f",involvedObject.uid={pod_uid}" if pod_uid else "")
    path = namespaced("/api/v1", namespace, "events")
    found = await api.list_all(path, PodEvent, fieldSelector=selector)
    return sorted(found.items, key=lambda event: event.last_timestamp)
