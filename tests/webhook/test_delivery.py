"""The chart's CSI driver, which only KAI's pods need."""

import pytest

from tests.testbed.webhook import one, render

pytestmark = pytest.mark.slow
KEEP = {"helm.sh/resource-policy": "keep"}


def kept(objects):
    return {o["kind"] for o in objects if o["metadata"].get("annotations") == KEEP}


@pytest.mark.parametrize("settings", [(), ("selinux.enabled=true",)])
def test_all_that_the_driver_needs_outlasts_an_uninstall(settings):
    rights = {"ServiceAccount", "ResourceQuota", "ClusterRole", "ClusterRoleBinding"}
    policy = "ValidatingAdmissionPolicy"
    to_open_gpus = {"Role", "RoleBinding", policy, f"{policy}Binding"}
    assert kept(render(*settings)) == {"CSIDriver", "DaemonSet", *rights, *to_open_gpus}


@pytest.mark.parametrize("mode", ["dra", "devicePlugin"])
def test_without_kai_there_is_no_driver_and_nothing_is_kept(mode):
    objects = render("kai.enabled=false", f"{mode}.enabled=true")
    assert kept(objects) == set()
    assert "kubelet" not in str(one(objects, "DaemonSet", "node"))
