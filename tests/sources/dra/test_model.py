"""The model of the Kubernetes half, and proof that it finds bugs."""

import os
import shutil

import pytest

from tests.sources.dra.model import STEPS, Breach, Model
from tests.testbed.parts import REPO

SEED = int(os.environ.get("MODEL_SEED", 1))
STEPS_TO_PLAY = int(os.environ.get("MODEL_STEPS", 40))


def test_every_container_has_what_status_says_or_is_reported(rig, gated, pod_cgroups):
    with Model(rig, gated, pod_cgroups, SEED) as model:
        model.play(STEPS_TO_PLAY)
    assert model.done.keys() == {step.__name__ for step in STEPS}


@pytest.mark.parametrize(
    ("file", "right", "wrong", "rule"),
    [
        ("sources/dra/service.py", "[result.main_request]", "[result.request]", "gets a GPU"),
        ("inject.py", "if self.gate:", "if False:", "starts with a live daemon"),
        # A spec belongs to the claim, and is written again only for a running pod.
        (
            "sources/dra/specs.py",
            "(told or has_a_spec or runs)",
            "runs and not has_a_spec",
            "every container starts|gets its share when it restarts",
        ),
    ],
    ids=["first-available", "no-gate-at-a-restart", "moved-claim"],
)
def test_a_bug_that_is_put_back_is_found(rig, gated, pod_cgroups, file, right, wrong, rule):
    path = shutil.copytree(REPO / "mps_agent", rig.dir / "site/mps_agent") / file
    assert right in path.read_text()
    path.write_text(path.read_text().replace(right, wrong))
    rig.env["PYTHONPATH"] = str(rig.dir / "site")
    with Model(rig, gated, pod_cgroups, 1, patience=15) as model, pytest.raises(Breach, match=rule):
        model.play(40)
