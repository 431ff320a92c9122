"""A real etcd and kube-apiserver on loopback, with the account that KAI gives reservations."""

import contextlib
import http.client
import itertools
import json
import os
import shutil
import socket
import ssl
import subprocess
import tempfile
import threading
from pathlib import Path
from uuid import uuid4

from tests.testbed import parts
from tests.testbed.pod_network import PodNetwork
from tests.testbed.waiting import eventually

KAI = "kai-resource-reservation"


# Each worker has ports of its own, below those that the kernel gives to outgoing connections.
_FIRST_PORT = 12000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 20)
_PORTS = itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + 1000))


def free_port():
    while True:
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("", port := next(_PORTS)))
            return port


def certificate(directory, name, names="IP:127.0.0.1"):
    """A self-signed certificate and its key."""
    cert, key = directory / f"{name}.crt", directory / f"{name}.key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    extra = ["-subj", f"/CN={name}", "-addext", f"subjectAltName={names}"]
    subprocess.run(
        [*command.split(), *extra, "-out", cert, "-keyout", key], check=True, capture_output=True
    )
    return cert, key


def plain_kubeconfig(path, port):
    """For a loopback port that is not a real API server."""
    config = {
        "clusters": [{"name": "t", "cluster": {"server": f"http://127.0.0.1:{port}"}}],
        "contexts": [{"name": "t", "context": {"cluster": "t"}}],
        "current-context": "t",
    }
    path.write_text(json.dumps(config))
    return path


def kai_objects():
    meta = {"name": KAI, "namespace": KAI}
    rbac = "rbac.authorization.k8s.io"
    verbs = ["get", "list", "watch", "patch", "update"]
    return [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": KAI}},
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": meta},
        {
            "apiVersion": f"{rbac}/v1",
            "kind": "Role",
            "metadata": meta,
            "rules": [{"apiGroups": [""], "resources": ["pods"], "verbs": verbs}],
        },
        {
            "apiVersion": f"{rbac}/v1",
            "kind": "RoleBinding",
            "metadata": meta,
            "roleRef": {"apiGroup": rbac, "kind": "Role", "name": KAI},
            "subjects": [{"kind": "ServiceAccount", **meta}],
        },
    ]


def define_kind(cluster, kind, group, version, scope="Cluster"):
    """Add a stand-in for one of KAI's kinds, which takes any fields."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": group,
        "scope": scope,
        "names": {"plural": f"{kind.lower()}s", "kind": kind},
        "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
    }
    name = f"{kind.lower()}s.{group}"
    definition = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    cluster.apply(definition | {"metadata": {"name": name}, "spec": spec})
    eventually(lambda: name in cluster.kubectl("api-resources", "-o", "name"))


def reservation_pod(group, name=None, node="node1"):
    """As KAI's binder makes it."""
    env = [
        {
            "name": f"POD_{field.upper()}",
            "valueFrom": {"fieldRef": {"fieldPath": f"metadata.{field}"}},
        }
        for field in ("name", "namespace")
    ]
    container = {
        "name": "resource-reservation",
        "image": "localhost/pause:test",
        "env": env,
        "resources": {"limits": {"nvidia.com/gpu": "1"}},
        "securityContext": {"runAsNonRoot": True, "runAsUser": 10000},
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name or f"gpu-reservation-{uuid4().hex[:8]}",
            "namespace": KAI,
            "labels": {"app": KAI, "runai-gpu-group": group},
        },
        "spec": {
            "nodeName": node,
            "serviceAccountName": KAI,
            "containers": [container],
        },
    }


def tenant_pod(namespace="default", spec=None, labels=None, **annotations):
    """`gpu_fraction="0.5"` is the annotation `gpu-fraction`."""
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": f"tenant-{uuid4().hex[:8]}",
            "namespace": namespace,
            "labels": labels or {},
            "annotations": {key.replace("_", "-"): text for key, text in annotations.items()},
        },
        "spec": {
            "schedulerName": "kai-scheduler",
            "containers": [{"name": "main", "image": "workload"}],
            **(spec or {}),
        },
    }


def as_kai_admits(pod):
    pod["spec"]["runtimeClassName"] = "nvidia"
    return pod


class Refused(Exception):
    def __init__(self, status, message):
        super().__init__(f"{status}: {message}")
        self.status = status


class Kube:
    """What tests do with any cluster."""

    headers = ()

    def call(self, method, path, body=None, kind=None):
        kind = kind or ("merge-patch+json" if method == "PATCH" else "json")
        headers = {"Content-Type": f"application/{kind}", **dict(self.headers)}
        with contextlib.closing(self.connect()) as connection:
            connection.request(method, path, None if body is None else json.dumps(body), headers)
            response = connection.getresponse()
            text = response.read().decode()
        self.warnings = response.headers.get_all("Warning", [])
        found = json.loads(text) if text.startswith("{") else text
        if response.status >= 300:
            raise Refused(response.status, found["message"] if text.startswith("{") else text)
        return found

    def apply(self, *objects):
        self.kubectl("apply", "-f", "-", stdin="\n".join(map(json.dumps, objects)))

    def token(self, account=KAI, namespace=KAI):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.call("POST", path, {"spec": {}})["status"]["token"]

    @staticmethod
    def path(pod):
        return "/api/v1/namespaces/{namespace}/pods/{name}".format(**pod["metadata"])

    def create(self, pod):
        return self.call(
            "POST", "/api/v1/namespaces/{namespace}/pods".format(**pod["metadata"]), pod
        )

    def get(self, pod):
        return self.call("GET", self.path(pod))

    def patch(self, pod, **metadata):
        return self.call("PATCH", self.path(pod), {"metadata": metadata})

    def delete(self, pod, grace=0):
        self.call("DELETE", f"{self.path(pod)}?gracePeriodSeconds={grace}")

    def annotations(self, pod):
        return self.get(pod)["metadata"].get("annotations", {})

    def annotated(self, pod, state, **options):
        def reached():
            found = self.annotations(pod)
            # A slow start says this first, and then its outcome.
            is_early = found.get("mps-agent.io/reason-code") == "NotReported"
            return found.get("mps-agent.io/state") == state and not is_early and found

        return eventually(reached, lambda: f"{state}: {self.annotations(pod)}", **options)

    def namespace(self, name, **labels):
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})

    def account(self, namespace, name="default"):
        """Pods need it, and here no controller makes it."""
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts"
        self.call("POST", path, {"metadata": {"name": name}})

    def bind(self, pod, node="node1"):
        binding = {"metadata": {"name": pod["metadata"]["name"]}, "target": {"name": node}}
        self.call("POST", f"{self.path(pod)}/binding", binding)

    def label_and_bind(self, pod, group, node="node1"):
        """The binder's last steps. After a refused label, it posts an Event and claims success."""
        try:
            self.patch(pod, labels={"runai-gpu-group": group})
        except Refused as refusal:
            meta = self.get(pod)["metadata"]
            about = {"kind": "Pod"} | {key: meta[key] for key in ("namespace", "name", "uid")}
            event = {"metadata": {"generateName": "binder-"}, "involvedObject": about}
            event |= {"type": "Warning", "reason": "BindingError", "message": str(refusal)}
            self.call("POST", f"/api/v1/namespaces/{meta['namespace']}/events", event)
            bound = {"conditions": [{"type": "PodBound", "status": "True"}]}
            self.call("PATCH", f"{self.path(pod)}/status", {"status": bound})
            raise
        self.bind(pod, node)

    def events(self, pod, reason):
        meta = pod["metadata"]
        query = f"fieldSelector=involvedObject.name={meta['name']},reason={reason}"
        found = self.call("GET", f"/api/v1/namespaces/{meta['namespace']}/events?{query}")
        return [event["message"] for event in found["items"]]


class Cluster(Kube):
    def __init__(self, gates=""):
        self.tools = parts.kubernetes()
        self.dir = Path(tempfile.mkdtemp(prefix="mps-k8s-", dir=parts.SCRATCH))
        self.port, self.processes = free_port(), []
        self._pod_network = PodNetwork()
        self.cert, key = certificate(self.dir, "apiserver")
        self.admin_token = uuid4().hex
        self.headers = {"Authorization": f"Bearer {self.admin_token}"}
        (self.dir / "tokens").write_text(f"{self.admin_token},admin,admin,system:masters\n")
        etcd, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._start(
            f"etcd --unsafe-no-fsync --data-dir {self.dir}/etcd --listen-client-urls {etcd} "
            f"--advertise-client-urls {etcd} --listen-peer-urls {peers}"
        )
        self._start(
            f"kube-apiserver --etcd-servers {etcd} --secure-port {self.port} "
            "--bind-address 127.0.0.1 --advertise-address 127.0.0.1 "
            "--endpoint-reconciler-type none --service-cluster-ip-range 10.96.0.0/24 "
            f"--tls-cert-file {self.cert} --tls-private-key-file {key} "
            f"--token-auth-file {self.dir}/tokens --authorization-mode RBAC "
            f"--service-account-issuer https://test --service-account-key-file {self.cert} "
            f"--service-account-signing-key-file {key} --allow-privileged "
            f"--feature-gates={gates} "
        )
        self._tls = ssl.create_default_context(cafile=self.cert)
        self.admin = self.kubeconfig(self.dir / "admin", self.admin_token)
        try:
            eventually(self._ready, lambda: (self.dir / "log").read_text()[-3000:], 120, 0.2)
            self.apply(*kai_objects())
            self.account("default")
        except BaseException:
            self.close()
            raise

    def _start(self, command):
        program, *arguments = command.split()
        env = {"HTTP_PROXY": f"http://127.0.0.1:{self._pod_network.port}", "GOGC": "400"}
        with (self.dir / "log").open("ab") as log:
            argv = [self.tools / program, *arguments]
            self.processes.append(subprocess.Popen(argv, stdout=log, stderr=log, env=env))

    def _ready(self):
        with contextlib.suppress(OSError, Refused):
            return self.call("GET", "/readyz") and self.call("GET", "/api/v1/namespaces/default")

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()
        self._pod_network.close()
        shutil.rmtree(self.dir)

    def connect(self):
        return http.client.HTTPSConnection("127.0.0.1", self.port, context=self._tls, timeout=30)

    def kubectl(self, *words, stdin=None):
        argv = [self.tools / "kubectl", "--kubeconfig", self.admin, "--cache-dir", self.dir, *words]
        return subprocess.check_output(argv, input=stdin, text=True)

    def kubeconfig(self, path, token=None, port=None):
        server = f"https://127.0.0.1:{port or self.port}"
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [
                {
                    "name": "t",
                    "cluster": {"server": server, "certificate-authority": str(self.cert)},
                }
            ],
            "users": [{"name": "t", "user": {"token": token or self.token()}}],
            "contexts": [{"name": "t", "context": {"cluster": "t", "user": "t"}}],
            "current-context": "t",
        }
        path.with_suffix(".new").write_text(json.dumps(config))
        return path.with_suffix(".new").replace(path)

    def reserve(self, rig, pod, *words, port=None, token=None, **options):
        """Start the pod's entrypoint, as the kubelet would."""
        meta = pod["metadata"]
        env = {
            "POD_NAME": meta["name"],
            "POD_NAMESPACE": meta["namespace"],
            "KUBECONFIG": str(self.kubeconfig(rig.dir / "kubeconfig", token, port)),
        }
        quiet = [] if rig.simulated else ["--no-start-server"]
        return rig.start("reserve", *quiet, *words, env=env | options.pop("env", {}), **options)


class Link:
    """A loopback proxy to the API server that can be cut, or fall silent."""

    def __init__(self, target_port):
        self._target, self._sockets, self._silent = target_port, [], set()
        self.up = True
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.up = False
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def silence(self):
        """Open connections stay open, and carry nothing any more."""
        self._silent.update(self._sockets)

    def close(self):
        self._sockets.append(self._listener)
        self.cut()
        for each in self._sockets:
            each.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                if not self.up:
                    near.close()
                    continue
                far = socket.create_connection(("127.0.0.1", self._target))
                self._sockets += [near, far]
                if not self.up:  # it was cut while this connection was being made
                    self.cut()
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if source not in self._silent:
                    sink.sendall(data)
            if source not in self._silent:
                sink.shutdown(socket.SHUT_WR)
