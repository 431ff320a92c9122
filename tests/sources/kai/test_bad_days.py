"""Faults under KAI, with the chart's defaults on the real kubelet, and nobody to mend them.

KAI's imitation chooses each pod's GPU. Without a GPU, `cuinit` prints 805 when it reached a daemon.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.testbed.kai import Kai
from tests.testbed.node import SHARE, group_of
from tests.testbed.sandbox import TESTBED
from tests.testbed.workloads import Workloads, uid_of

HALF = "0=7648M"  # of what is left after the headroom


@pytest.fixture(scope="module")
def scheduler(node):
    node.offer_gpus(4)
    node.helm(defaults=True)
    with contextlib.closing(Kai(node)):
        yield
    node.uninstall()


@pytest.fixture
def apps(node, scheduler):
    yield (workloads := Workloads(node))
    workloads.clear()


def gets(node, pod):
    return node.sh(pod, f"{SHARE}; cuinit").split()


def says(result):
    return " ".join((result.stdout + result.stderr).split())


def test_after_a_reboot_every_replica_runs_again(node, apps):
    apps.deploy("model", 3)
    before = apps.running("model", 3)
    apps.deploy("notebook", mps=None, gpu_fraction="0.6")
    (notebook,) = apps.running("notebook")

    node.box.inside(TESTBED / "reboot.sh")
    for pod in apps.running("model", 3, other_than=before):
        assert gets(node, pod) == [HALF, "50", "805"]
    assert all("can never run again" in node.events(pod, "MpsEvicted")[0] for pod in before)
    # No MPS pod needs this group, so it is left alone.
    assert list(map(uid_of, apps.running("notebook"))) == [uid_of(notebook)]
    assert apps.reservation_of(notebook)["status"]["reason"] == "UnexpectedAdmissionError"
    dead = group_of(notebook)
    assert "has ended (UnexpectedAdmissionError)" in says(node.mps("status", dead[:8]))

    apps.deploy("small", gpu_fraction="0.25")  # KAI sends it to the fullest group, the dead one
    (small,) = apps.running("small")
    assert "has ended" in node.events(small, "MpsRefused")[0]
    assert gets(node, small)[-1] == "805"
    apps.running("notebook")


def test_a_pod_that_its_budget_holds_pages_until_it_can_go(node, apps):
    apps.deploy("model")
    (pod,) = apps.running("model")
    node.kubectl("create", "pdb", "model", "--selector=app=model", "--min-available=1")
    node.delete(apps.reservation_of(pod))

    apps.until(lambda: 'code="EvictionRefused"' in node.scrape())
    name = pod["metadata"]["name"]
    assert f'kind="no_reservation",namespace="default",pod="{name}"' in node.scrape()
    assert "disruption budget" in apps.until(lambda: node.events(pod, "MpsEvictionRefused"))[0]
    table = node.mps("status")
    assert table.returncode == 1
    assert "unhealthyPodEvictionPolicy" in table.stdout
    report = node.mps("doctor", f"default/{name}")
    assert report.returncode == 1
    assert "[no-reservation]" in report.stdout and "[eviction-refused]" in report.stdout

    node.kubectl("delete", "pdb", "model")
    (new,) = apps.running("model", other_than=[pod])
    assert gets(node, new) == [HALF, "50", "805"]


def test_a_sick_gpu_is_passed_over_until_it_works_again(node, apps):
    apps.deploy("first", gpu_fraction="0.6")
    (first,) = apps.running("first")
    apps.xid(first, 74)  # this one passes by itself
    apps.until(lambda: apps.is_closed(first))
    assert "closed to KAI's scheduler, since it takes no new work" in says(node.mps("status"))
    apps.until(lambda: not apps.is_closed(first))

    apps.xid(first, 48)
    apps.until(lambda: apps.is_closed(first))
    apps.deploy("later", 2, gpu_fraction="0.2")
    sick = apps.gpu_of(first)
    assert sick not in map(apps.gpu_of, apps.running("later", 2))
    assert list(map(uid_of, apps.pods("first"))) == [uid_of(first)]

    # The runbook's reset.
    gpu = f"node1/{sick}"
    node.kubectl("delete", "deployment", "first")
    apps.until(lambda: f'group="{sick}",state="down"}} 1' in node.scrape())
    assert "Xid 48" in says(node.mps("status", "--problems"))
    assert "Xid 48" in node.sh(node.ours("node"), "mps-agent doctor || true")
    (node.driver / "nvml/xids-0").unlink()
    for command, answer in (("stop", "keeps it from a reset"), ("start", "counts as reset")):
        result = node.mps(command, gpu)
        assert result.returncode == 0, says(result)
        assert answer in result.stdout, says(result)
    assert "nothing to do" in node.mps("stop", gpu, "--drain").stdout
    apps.deploy("large", gpu_fraction="0.9")
    assert apps.gpu_of(*apps.running("large")) == sick
    assert "0 errors, 0 warnings" in node.sh(node.ours("node"), "mps-agent doctor")


def test_a_gpu_without_mps_sends_mps_pods_elsewhere_and_nobody_is_evicted(node, apps):
    with apps.without_the_webhook():
        apps.deploy("notebook", mps=None, gpu_fraction="0.3")
        (notebook,) = apps.running("notebook")
    assert not apps.is_closed(notebook)
    apps.deploy("model")
    (pod,) = apps.running("model")
    assert gets(node, pod) == [HALF, "50", "805"]
    assert "does not run mps-agent" in node.events(pod, "MpsRefused")[0]
    assert list(map(uid_of, apps.running("notebook"))) == [uid_of(notebook)]


def test_renew_evicts_each_replica_once_and_keeps_the_others_ready(node, apps):
    with apps.without_the_webhook():
        apps.deploy("model", 4, ready_after=8, mps=None, gpu_fraction="0.4")
        before = apps.running("model", 4)
    seen, fewest = set(), 4
    with ThreadPoolExecutor() as pool:
        renewal = pool.submit(node.mps, "renew", "--all", "--yes")

        def is_done():
            nonlocal fewest
            seen.update(map(uid_of, apps.pods("model")))
            fewest = min(fewest, len(apps.ready("model")))
            return renewal.done()

        apps.until(is_done)
    assert "Renewed 2 of 2" in renewal.result().stdout, says(renewal.result())
    assert (fewest, len(seen)) == (2, 8)
    for pod in apps.running("model", 4, other_than=before):
        assert apps.reservation_of(pod)["metadata"]["annotations"]["mps-agent.io/state"] == "ready"
        assert not apps.is_closed(pod)


def test_a_size_that_the_gpu_cannot_give_is_settled_once(node, apps):
    (reserved := node.driver / "nvml/reserved").write_text("450")
    try:
        apps.deploy("most", gpu_fraction=None, gpu_memory="15200")
        (most,) = apps.running("most")
        apps.deploy("pair", 2, gpu_fraction=None, gpu_memory="7600")
        (one, _) = apps.running("pair", 2)
        apps.deploy("least", gpu_fraction="0.005")
        (least,) = apps.running("least")
    finally:
        reserved.unlink()
    assert (gets(node, most)[0], gets(node, least)[0]) == ("0=14846M", "0=100M")
    assert "asks for 15200 MiB, and gets 14846" in node.events(most, "MpsShareResized")[0]
    assert "asks for 74 MiB, and gets 100" in node.events(least, "MpsShareResized")[0]
    assert node.events(most, "MpsRefused") + node.events(least, "MpsRefused") == []
    report = says(node.mps("doctor", group_of(one)))
    assert "nvidia.com/gpu.memory=14846" in report and "headroom" not in report
