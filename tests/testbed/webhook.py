"""The webhook on loopback, and the chart as Helm renders it."""

import base64
import contextlib
import http.client
import json
import os
import re
import ssl
import subprocess
from pathlib import Path

import yaml

from tests.testbed import parts
from tests.testbed.cluster import certificate, free_port, plain_kubeconfig, tenant_pod
from tests.testbed.node import CHART


def render_text(*settings, check=True, values=os.devnull, chart=CHART):
    argv = [parts.kubernetes() / "helm", "template", "mps-agent", chart, "-n", "mps-agent"]
    argv += [
        "--kube-version=1.34.0",
        f"--values={values}",
        *(f"--set={setting}" for setting in settings),
    ]
    result = subprocess.run(argv, capture_output=True, text=True)
    assert (result.returncode == 0) is check, result.stderr
    return result.stdout if check else result.stderr


def render(*settings, check=True, **options):
    text = render_text(*settings, check=check, **options)
    return [each for each in yaml.load_all(text, yaml.CSafeLoader) if each] if check else text


def pod_template(objects, component):
    kind = "Deployment" if component == "webhook" else "DaemonSet"
    return one(objects, kind, component)["spec"]["template"]


def one(objects, kind, name=""):
    (found,) = (o for o in objects if o["kind"] == kind and o["metadata"]["name"].endswith(name))
    return found


def grant(cluster, objects):
    """The chart's accounts, permissions and policies, without its pods and webhooks."""
    cluster.namespace("mps-agent")
    kinds = ("ServiceAccount", "Role", "Binding", "ValidatingAdmissionPolicy")
    cluster.apply(*(each for each in objects if each["kind"].endswith(kinds)))


def by_url(configuration, port, cert):
    for hook in configuration["webhooks"]:
        path = hook["clientConfig"].get("service", {}).get("path", "/")
        bundle = base64.b64encode(cert.read_bytes()).decode()
        hook["clientConfig"] = {"url": f"https://127.0.0.1:{port}{path}", "caBundle": bundle}
    return configuration


class Webhook:
    """Runs with the chart's own arguments and service account. Without a cluster, lookups fail."""

    def __init__(self, rig, cluster, objects, **options):
        self.port, (self.cert, self.key) = free_port(), certificate(rig.dir, "webhook")
        spec = pod_template(objects, "webhook")["spec"]
        (container,) = spec["containers"]
        arguments = [*container["args"], f"--port={self.port}", "--address=127.0.0.1"]
        self.metrics_port = free_port()
        arguments += [f"--metrics-port={self.metrics_port}"]
        arguments += [f"--tls-cert={self.cert}", f"--tls-key={self.key}"]
        config = rig.dir / "webhook-kubeconfig"
        if cluster:
            cluster.kubeconfig(config, cluster.token(spec["serviceAccountName"], "mps-agent"))
        else:
            plain_kubeconfig(config, free_port())
        env = {each["name"]: each["value"] for each in container.get("env", [])}
        env["KUBECONFIG"] = str(config)
        self.process = rig.start("webhook", *arguments, env=env, **options)
        self.process.says("serving admission reviews")

    def peak_mib(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024

    def connect(self):
        context = ssl.create_default_context(cafile=self.cert)
        return http.client.HTTPSConnection("127.0.0.1", self.port, context=context, timeout=30)

    def request(self, method, path, body=None):
        with contextlib.closing(self.connect()) as connection:
            connection.request(method, path, body)
            response = connection.getresponse()
            return response.status, response.read().decode()


def review(pod, old=None):
    request = {
        "uid": "1",
        "operation": "UPDATE" if old else "CREATE",
        "object": pod,
        "oldObject": old,
    }
    return json.dumps(
        {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request},
        separators=(",", ":"),
    )


def _mps_pod(*others, **main):
    spec = {"containers": [{"name": "main", **main}, *others]}
    return tenant_pod(spec=spec, mps="true", gpu_fraction="0.5")


_PIPE = {
    "name": "mps-agent",
    "mountPath": "/run/nvidia-mps",
    "readOnly": True,
}
# Pods of about `n` small parts, in the shapes that cost the webhook most.
HOSTILE = {
    "containers": lambda n: _mps_pod(*[{}] * n),
    "variables of one name": lambda n: _mps_pod(
        env=[{"name": "MPS_AGENT_GROUP", "value": str(i)} for i in range(n)]
    ),
    "mounts": lambda n: _mps_pod(
        volumeMounts=[{"mountPath": f"/{i}"} for i in range(n // 2)] + [_PIPE] * (n // 2)
    ),
    "nested objects": lambda n: _mps_pod(other=[{"a": {"b": {"c": {"d": {}}}}}] * (n // 2)),
}
