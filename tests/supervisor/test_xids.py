"""Xids and a failing NVML, as the stand-in for NVML plays them."""

from signal import SIGKILL

import pytest

from mps_agent.model.gpu import Usage
from mps_agent.model.paths import GroupPaths
from mps_agent.nvml.device import Sample
from mps_agent.rundir import admin
from mps_agent.supervisor import hardware
from mps_agent.supervisor.hardware import QUIET_FOR, Hardware, observe, observe_xids
from tests.testbed.rig import uuid
from tests.testbed.waiting import eventually

ANSWER, SILENCE = Sample(Usage()), Sample(failure="NVML does not answer")


def report(rig, *numbers):
    with (rig.nvml / "xids-0").open("a") as file:
        file.write("".join(f"{number}\n" for number in numbers))


def listening(rig, *words):
    agent = rig.run(*words)
    rig.heartbeats(1)
    return agent


def needs_a_reset(rig, number=48):
    status = rig.wait("degraded", reason=f"Xid {number} ")
    return "needs a reset" in status["reason"] and status["takes_work"] is False


def test_an_xid_that_leaves_the_gpu_working_changes_nothing_and_advises_no_reset(rig):
    listening(rig)
    report(rig, 31, 63)
    rig.event("Xid")
    assert rig.heartbeats(1)["state"] == "ready"
    assert [event["message"].partition("Xid ")[2] for event in rig.events()] == [
        "31; restart the application that it hit, and the GPU works on",
        "63, which needs no action",
    ]


def test_the_classes_of_xids_do_not_overlap():
    classes = hardware.NEED_A_RESET, hardware.END_AN_APPLICATION, hardware.NEED_NO_ACTION
    assert len(set().union(*classes)) == sum(map(len, classes))


def test_an_unclassed_xid_is_over_once_nvml_answers_after_a_quiet_time():
    sick = observe_xids(Hardware(), [74], 0)
    assert observe(sick, ANSWER, QUIET_FOR - 1).problem
    assert observe(sick, SILENCE, QUIET_FOR + 1).problem
    assert "Xid 74" in observe(sick, Sample(lost="GPU is lost"), QUIET_FOR + 1).trouble
    assert observe(sick, ANSWER, QUIET_FOR + 1).problem is None


@pytest.mark.parametrize("number", [154, 63, 109])
def test_the_drivers_recovery_action_decides_after_an_xid_outside_the_list(rig, number):
    (rig.nvml / "recovery").write_text("0")
    listening(rig)
    report(rig, number)
    rig.event("Xid")
    assert "needs a reset" not in rig.heartbeats(1)["reason"]
    (rig.nvml / "recovery").write_text("1")
    rig.wait("degraded", reason=f"Xid {number} and needs a reset")
    assert (rig.root / ".reset-due" / uuid(0)).exists()


def test_neither_109_nor_an_applications_xid_holds_a_gpu():
    assert observe_xids(Hardware(), [109], 0).problem is None
    after_31 = observe_xids(Hardware(), [31], 0)
    assert observe(after_31, Sample(Usage(), asks_for_recovery=True), 1).problem is None


def test_the_recovery_action_is_awaited_until_nvml_has_answered_after_a_quiet_time():
    h = observe(observe_xids(Hardware(), [63], 0), SILENCE, 2 * QUIET_FOR)
    assert h.had_an_xid
    assert not observe(h, Sample(Usage(), asks_for_recovery=False), 2 * QUIET_FOR).had_an_xid


def test_only_damage_that_was_shown_and_is_gone_counts_as_a_reset():
    clean = Sample(Usage(), damaged=False)
    sick = observe_xids(Hardware(), [48], 0)
    assert observe(sick, clean, 1e6).problem
    for damage in (Sample(Usage(), damaged=True), Sample(lost="GPU is lost")):
        shown = observe(sick, damage, 1)
        assert observe(shown, SILENCE, 2).problem
        assert observe(shown, clean, 2).problem is None


def test_a_due_reset_holds_across_agents_until_an_operator_starts_the_group(rig):
    agent = listening(rig)
    report(rig, 48)
    assert needs_a_reset(rig)
    rig.cli("hand-over")
    assert needs_a_reset(rig)
    agent.stop()
    assert rig.cli("reap").returncode == 0
    agent = rig.run("--no-start-server", state="degraded")
    assert needs_a_reset(rig)
    assert "double-bit ECC error" in rig.cli("exec", "gpu0", "--", "true").stderr

    assert rig.cli("start", "gpu0").returncode == 0
    assert rig.wait("ready")["takes_work"]
    agent.stop(SIGKILL)
    rig.run()


@pytest.mark.parametrize("sign", ["ecc", "recovery"])
def test_a_reset_while_no_agent_runs_is_seen(rig, sign):
    agent = listening(rig)
    (rig.nvml / sign).write_text("1")
    report(rig, 48)
    assert needs_a_reset(rig)
    assert rig.heartbeats(2)["state"] == "degraded"
    agent.stop()
    (rig.nvml / sign).write_text("0")
    rig.run()
    assert not list((rig.root / ".reset-due").iterdir())


def test_a_reboot_ends_a_due_reset(rig):
    agent = listening(rig)
    report(rig, 48)
    assert needs_a_reset(rig)
    agent.stop()
    (record,) = (rig.root / ".reset-due").iterdir()
    record.write_text(record.read_text().replace('"boot":"', '"boot":"another '))
    rig.run()
    assert rig.status()["takes_work"]


def test_an_xid_comes_through_while_a_sample_hangs(rig):
    listening(rig)
    (rig.nvml / "hang-processes").touch()
    rig.wait(until=lambda status: not status["usage_known"])
    report(rig, 48)
    assert needs_a_reset(rig)


def test_an_xid_behind_many_harmless_ones_comes_with_them(rig):
    listening(rig)
    report(rig, *[31] * 2000, 48)
    assert needs_a_reset(rig)
    assert rig.status()["event_counts"]["Xid"] <= 3  # the write may straddle two reads


def test_no_xid_is_lost_when_another_gpu_is_stopped(rig):
    rig.gpus(2)
    listening(rig)
    rig.wait("ready", "gpu1")
    rig.heartbeats(1)  # so that the stop comes well before the next read
    report(rig, 48)
    admin.ask(GroupPaths(rig.root, "gpu1"), admin.Stop(), lambda progress: None)
    assert needs_a_reset(rig)


def test_an_agent_whose_nvml_hangs_for_long_records_that(rig):
    rig.run()
    (rig.nvml / "hang-processes").touch()
    eventually(lambda: "NvmlFailing" in str(rig.events()), timeout=90)
    (rig.nvml / "hang-processes").unlink()
    rig.wait("ready", until=lambda status: status["usage_known"])


def test_nvml_that_fails_for_long_is_an_event():
    h, events = Hardware(), []
    for now, sample in [(0, SILENCE), (29, SILENCE), (30, ANSWER), (31, SILENCE), (61, SILENCE)]:
        h = observe(h, sample, now)
        events.append(hardware.nvml_failure(h, sample, now))
    assert events[:-1] == [None] * 4
    assert events[-1].code == "NvmlFailing"
    assert "NVML does not answer" in events[-1].message
