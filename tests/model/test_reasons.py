"""The table of reasons."""

import pytest

from mps_agent.model.codes import Code
from mps_agent.model.errors import UsageError
from mps_agent.model.status import GroupStatus, State

IN_A_CLUSTER = {"node": "n1", "agent_pod": "ns/agent"}


def advice(reason, **where):
    return GroupStatus(name="gpu0", state=State.DOWN, **where).because(State.DOWN, reason).advice


@pytest.mark.parametrize("where", [{}, IN_A_CLUSTER])
@pytest.mark.parametrize("code", [code for code in Code if code.message])
def test_every_reason_has_a_whole_cure(code, where):
    reason = code.reason("x", "y", "z")
    cure = advice(reason, **where)
    assert cure.endswith(".")
    assert "{" not in cure + reason.message


def test_a_cure_names_the_commands_that_work_where_it_is_read():
    stuck, failed = Code.SERVER_STUCK.reason(7, "is stuck"), Code.SERVER_FAILED.reason("no GPU")
    assert "`mps-agent restart gpu0 --force`" in advice(stuck)
    assert "`kubectl mps restart n1/gpu0 --force`" in advice(stuck, **IN_A_CLUSTER)
    assert (
        advice(failed, **IN_A_CLUSTER) == "Read `kubectl mps logs n1/gpu0`, and check `nvidia-smi`."
    )


def test_a_users_text_is_neither_split_nor_formatted():
    error = UsageError("'a. B{0}' is no size", "Write {this}.").within("x. Y.toml")
    reason = error.reason(Code.BAD_SETTING)
    assert (reason.message, advice(reason)) == ("x. Y.toml: 'a. B{0}' is no size", "Write {this}.")
