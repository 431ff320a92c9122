"""The model of the Kubernetes half, and proof that it finds bugs."""

import os
import sys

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
    ("bug", "rule"),
    [
        ("first_available", "gets a GPU"),
        ("no_gate_at_a_restart", "starts with a live daemon"),
        ("moved_claim", "every container starts|gets its share when it restarts"),
    ],
)
def test_a_bug_that_is_put_back_is_found(rig, gated, pod_cgroups, bug, rule):
    plant = f"from tests.sources.dra.bugs import {bug}; {bug}()"
    program = f"import sys; {plant}; from mps_agent.__main__ import main; main()"
    rig.env["PYTHONPATH"] = str(REPO)
    model = Model(rig, gated, pod_cgroups, 1, patience=15, program=(sys.executable, "-c", program))
    with model, pytest.raises(Breach, match=rule):
        model.play(40)
