"""`make release`, and each install page word for word, on the real kubelet.

What the pages cannot know of this machine is added around their commands: the registry is on the
sandbox's loopback, the node has its driver in a directory, and our image stands in for Ubuntu's.
"""

import fcntl
import json
import os
import re
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from mps_agent import __version__
from tests.testbed import parts
from tests.testbed.cluster import KAI, define_kind
from tests.testbed.images import IMAGE
from tests.testbed.node import group_of
from tests.testbed.waiting import eventually

NODE = "second-node"
REGISTRY = "localhost:5000"
POD = {"metadata": {"name": "first-share", "namespace": "default"}}


def commands(page):
    """Return the shell blocks of a page's numbered steps."""
    steps = re.findall(r"^## \d\..*?(?=^## |\Z)", (parts.REPO / page).read_text(), re.S | re.M)
    return [block for step in steps for block in re.findall(r"```sh\n(.*?)```", step, re.S)]


@pytest.fixture(scope="module")
def dist(node):
    """Build as the first step says, outside the sandbox, on the layers of the tests' image."""
    parts.need_programs("skopeo")
    parts.release_tool("syft")
    work, store = node.box.work, parts.PARTS / "buildah"
    storage = f'driver = "overlay"\ngraphroot = "{store}/store"\nrunroot = "{store}/run"'
    (work / "storage.conf").write_text(f"[storage]\n{storage}\n")
    options = "--isolation chroot --pull-never --build-arg BASE_IMAGE=localhost/base:test"
    if bundle := os.environ.get("SSL_CERT_FILE"):
        options += f" -v {bundle}:/run/build-ca.crt:ro -v {store}/pip.conf:/etc/pip.conf:ro"
    env = {"CONTAINERS_STORAGE_CONF": str(work / "storage.conf"), "BUILD_OPTIONS": options}
    env |= {"DIST": str(work / "dist"), "REGISTRY": REGISTRY, "BUNDLES": "3.11-amd64"}
    with (parts.PARTS / "image.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        node.box.outside("unshare", "--mount", "make", "-C", parts.REPO, "release", env=env)
    config = {"version": "0.1", "http": {"addr": "127.0.0.1:5000"}}
    config["storage"] = {"filesystem": {"rootdirectory": str(work / "registry")}}
    (work / "registry.yaml").write_text(json.dumps(config))
    serve = f"{parts.registry()} serve registry.yaml"
    node.run("sh", "-c", f"cd {work}; setsid {serve} >log/registry.log 2>&1 &")
    eventually(lambda: node.run("curl", "-s", f"{REGISTRY}/v2/", check=False), pause=0.2)
    node.run("ctr", "-n", "k8s.io", "images", "tag", IMAGE, "docker.io/library/ubuntu:24.04")
    tools = {"UV_TOOL_DIR": str(work / "tools"), "UV_TOOL_BIN_DIR": str(work / "tools/bin")}
    uv = sys.executable, "-m", "uv", "tool", "install", "--python", sys._base_executable
    node.box.outside(*uv, *work.glob("dist/*.whl"), env=tools)
    return work / "dist"


def follow(node, dist, page, meanwhile=lambda shell: None):
    """Run a page's commands in one shell, and return the variables that its first pod prints."""
    own = {"env": {"MPS_AGENT_NO_START_SERVER": 1}}
    values = {"reservation": own, "webhook": {"replicas": 1}}
    values |= dict.fromkeys(("dra", "devicePlugin"), own | {"driverDir": str(node.driver)})
    (node.box.work / "testbed.yaml").write_text(json.dumps(values))
    prelude = f"""
        set -eu; cd {parts.REPO}; PATH=$PATH:{dist.parent}/tools/bin
        export REGISTRY={REGISTRY} NODE=node1 PLATFORM=toolkit DIST={dist}
        helm() {{ command helm "$@" --plain-http -f {node.box.work}/testbed.yaml; }}
        make() {{ [ "$1" != release ] || shift; command make "$@"; }}
        pipx() {{ :; }}
    """
    script = prelude + "".join(commands("docs/install/kubernetes.md") + commands(page))
    with ThreadPoolExecutor(1) as pool:
        shell = pool.submit(node.run, "bash", "-c", script)
        meanwhile(shell)
        output = shell.result()
    assert "@sha256:" in node.ours("node")["spec"]["containers"][0]["image"]
    assert " ready " in output
    return dict(re.findall(r"^(\w+)=(.*)", output, re.M))


def test_the_files_agree_on_the_version_and_the_digest(node, dist):
    name = f"mps-agent-{__version__}"
    wheel = f"mps_agent-{__version__}-py3-none-any.whl"
    files = {wheel, f"{name}-python3.11-x86_64.tar.gz", f"{name}.oci.tar", f"{name}.spdx.json"}
    checked = subprocess.check_output(["sha256sum", "-c", "SHA256SUMS"], cwd=dist, text=True)
    assert set(re.findall(r"(.*): OK", checked)) == files | {f"{name}.tgz"}
    with (
        tarfile.open(dist / f"{name}.oci.tar") as image,
        tarfile.open(dist / f"{name}.tgz") as chart,
    ):
        (manifest,) = json.load(image.extractfile("index.json"))["manifests"]
        values = yaml.safe_load(chart.extractfile("mps-agent/values.yaml"))
    assert values["image"]["digest"] == manifest["digest"]
    packages = json.loads((dist / f"{name}.spdx.json").read_text())["packages"]
    assert {"libc6", "msgspec", "mps-agent"} <= {each["name"] for each in packages}
    assert __version__ in node.run(dist.parent / "tools/bin/kubectl-mps", "--version")


def test_the_page_for_dra(node, dist):
    env = follow(node, dist, "docs/install/dra.md")
    assert (env["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"], env["GPU_SHARE_FRACTION"]) == (
        "0=4000M",
        "0.1604",
    )
    node.kubectl("delete", "resourceclaimtemplates", "--all")
    node.uninstall()


def test_the_page_for_the_device_plugin(node, dist):
    assert follow(node, dist, "docs/install/device-plugin.md")["GPU_SHARE_MIB"] == "7648"
    node.uninstall()


def test_the_preflight_names_pod_security_in_kais_namespace(node):
    label = "pod-security.kubernetes.io/enforce"
    node.kubectl("label", "namespace", KAI, f"{label}=baseline")
    result = node.helm(check=False)
    node.kubectl("label", "namespace", KAI, f"{label}-")
    assert result.returncode == 1
    assert f"{label}=privileged" in result.stderr
    assert node.kubectl("get", "mutatingwebhookconfigurations", "-o", "name") == ""


def test_the_preflight_and_doctor_name_a_missing_kai_and_pod_security(node):
    assert "KAI Scheduler does not seem" in node.helm("kai.namespace=absent", check=False).stderr
    node.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "mps-agent"}})
    level = "label", "--overwrite", "namespace", "mps-agent"
    node.kubectl(*level, "pod-security.kubernetes.io/enforce=baseline")
    try:
        assert (
            "would reject mps-agent's own pods"
            in node.helm("kai.enabled=false", "dra.enabled=true", check=False).stderr
        )
        assert node.helm("preflight=false", "webhook.replicas=1", check=False).returncode == 0
        eventually(lambda: "violates PodSecurity" in node.mps("doctor").stdout, pause=0.5)
        findings = json.loads(node.mps("doctor", "--json").stdout)["findings"]
        assert {"own-pods-refused", "no-kai"} <= {each["id"] for each in findings}
    finally:
        node.kubectl(*level, "pod-security.kubernetes.io/enforce=privileged")
        node.uninstall()


def test_the_page_for_kai(node, dist):
    def be_the_binder(shell):
        eventually(
            lambda: shell.done() or "first-share" in node.kubectl("get", "pods"), None, 300, 0.5
        )
        if not shell.done():
            node.label_and_bind(POD, group_of(node.reserve()))

    define_kind(node, "Queue", "scheduling.run.ai", "v2")
    assert follow(node, dist, "docs/install/kai.md", be_the_binder)["GPU_SHARE_MIB"] == "4000"
    node.uninstall()
    node.kubectl("delete", "customresourcedefinition", "queues.scheduling.run.ai")


def test_the_workflow_passes_actionlint():
    subprocess.run(
        [parts.release_tool("actionlint"), *parts.REPO.glob(".github/workflows/*")], check=True
    )
