"""A reservation with the chart's permissions on the loopback cluster, and pods to put on it."""

import contextlib
import math
import os
import signal
from pathlib import Path
from uuid import uuid4

from tests.testbed import parts
from tests.testbed.cluster import KAI, reservation_pod, tenant_pod
from tests.testbed.waiting import eventually
from tests.testbed.webhook import one, render

ACCOUNT = "with-the-charts-grants"
LABEL = "runai-gpu-group"
T4_MIB = 15360


def grant_reservations(cluster):
    """To a second account, so that other tests keep KAI's bare one."""
    objects = render(f"kai.serviceAccount={ACCOUNT}", "enforcement.onViolation=evict")
    cluster.kubectl("create", "serviceaccount", "-n", KAI, ACCOUNT)
    subject = f"--serviceaccount={KAI}:{ACCOUNT}"
    cluster.kubectl("create", "rolebinding", "-n", KAI, ACCOUNT, f"--role={KAI}", subject)
    cluster.apply(*(one(objects, k, "reservation") for k in ("ClusterRole", "ClusterRoleBinding")))


class Shared:
    def __init__(self, rig, cluster, token, *words, **options):
        self.rig, self.cluster, self.name = rig, cluster, str(uuid4())
        self.pod = cluster.create(reservation_pod(self.name))
        words = "--hold-down=0.2", *words
        self.agent = cluster.reserve(rig, self.pod, *words, token=token, **options)
        self.wait(lambda status: status["tenants_known"] and status["state"] == "ready")

    def join(self, memory=None, threads=None, node="node1", spec=None, labels=None, **annotations):
        """A running pod. With `memory`, an MPS pod with that share.

        Its request is the smallest that covers both numbers, and its stamps narrow that to them.
        The given annotations beat those, and None leaves one out.
        """
        if memory:
            request = max(memory, math.ceil(T4_MIB * (threads or 0) / 100))
            stamps = {
                "group": self.name,
                "pinned-memory": f"0={memory}M",
                "thread-percentage": threads,
            }
            honest = {f"mps-agent.io/{key}": str(text) for key, text in stamps.items() if text}
            annotations = honest | {"mps": "true", "gpu_memory": str(request)} | annotations
        annotations = {key: text for key, text in annotations.items() if text is not None}
        labels = labels or {LABEL: self.name}
        spec = {"nodeName": node, **(spec or {})}
        pod = self.cluster.create(tenant_pod(spec=spec, labels=labels, **annotations))
        container = {"name": "main", "containerID": f"containerd://{os.urandom(32).hex()}"}
        container |= {"image": "x", "imageID": "x", "state": {"running": {}}}
        ready = [{"type": "Ready", "status": "True"}]
        status = {"phase": "Running", "conditions": ready, "containerStatuses": [container]}
        return self.cluster.call("PATCH", f"{self.cluster.path(pod)}/status", {"status": status})

    def kill(self):
        """Kill the keeper, whose agent dies with it, so that no other agent follows."""
        self.agent.stop(signal.SIGKILL)
        self.rig.wait("unsupervised", self.name)

    def wait(self, condition):
        return self.rig.wait(group=self.name, until=condition)

    def ceiling(self, memory, threads):
        return self.wait(
            lambda s: s["limits"] == {"memory_mib": memory, "thread_percentage": threads}
        )

    def violation(self, kind):
        def of_kind(status):
            return [each for each in status["violations"] if each["kind"] == kind]

        return of_kind(self.wait(of_kind))[0]


class PodCgroups:
    """Real cgroups below our own, laid out as a kubelet's."""

    def __init__(self):
        parts.need_root()
        self.mount = next(
            filter(Path.is_dir, map(Path, ["/sys/fs/cgroup/unified", "/sys/fs/cgroup"]))
        )
        self._own = self.mount / Path("/proc/self/cgroup").read_text().split("0::/")[1].strip()
        self._top = self._own / f"kubepods-test-{uuid4().hex[:8]}"

    def of(self, pod):
        container = pod["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
        path = self._top / f"pod{pod['metadata']['uid']}" / container
        path.mkdir(parents=True, exist_ok=True)
        return path

    def enter(self, pod):
        """A command prefix."""
        return "sh", "-c", f'echo $$ >{self.of(pod)}/cgroup.procs && exec "$@"', "-"

    def close(self):
        def removed():
            with contextlib.suppress(OSError):
                for directory, _, _ in os.walk(self._top, topdown=False):
                    for pid in Path(directory, "cgroup.procs").read_text().split():
                        (self._own / "cgroup.procs").write_text(pid)
                    os.rmdir(directory)
                return True

        eventually(removed)
