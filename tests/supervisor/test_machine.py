"""The state machine, without a process or a clock."""

from hypothesis import given, settings
from hypothesis import strategies as st

from mps_agent.model.codes import Reason
from mps_agent.model.status import State
from mps_agent.supervisor import machine as sm
from mps_agent.supervisor.machine import Action, Machine, Phase, step
from mps_agent.supervisor.policy import Decision, Observed, decide
from tests.testbed.values import NO_OVERRIDES, desired

RESULTS = {
    Action.LAUNCH: [sm.Launched(), sm.LaunchFailed(Reason())],
    Action.PROBE: [
        sm.Answered(True),
        sm.Answered(False),
        sm.Blocked(Reason()),
        sm.Missed(Reason()),
        sm.Unreachable(),
    ],
    Action.RETIRE: [sm.Ended()],
    Action.REAP: [sm.Ended()],
}
OUTSIDE = [
    sm.StartWanted(),
    sm.StopWanted(),
    sm.RestartWanted(False),
    sm.RestartWanted(True),
    sm.ProbeRequested(),
    sm.Died("died"),
]
READY = (sm.StartWanted(), sm.Launched(), sm.Answered(True))


def after(*events, m=None, now=0.0):
    m, action = m or Machine(), None
    for event in events:
        m, action = step(m, event, now)
    return m, action


def state(m):
    observed = Observed(m, last=Decision(state=State.READY))
    return decide(desired(start_server=False), NO_OVERRIDES, observed, 0).state


def test_a_dead_daemon_is_replaced_without_delay_and_is_not_ready_before_its_limits():
    m, action = after(*READY, sm.Died("died"), sm.Ended())
    assert action is Action.LAUNCH
    m, action = after(sm.Launched(), m=m)
    assert (state(m), action) == (State.STARTING, Action.PROBE)
    assert state(after(sm.Answered(True), m=m)[0]) is State.READY


def test_only_misses_in_a_row_mean_hung():
    miss = sm.Timer(), sm.Missed(Reason())
    m, _ = after(*READY, *miss, sm.Timer(), sm.Blocked(Reason()), *miss)
    assert (m.phase, state(m)) == (Phase.RUNNING, State.DEGRADED)
    m, action = after(*miss, m=m)
    assert (action, dict(m.restarts)) == (Action.RETIRE, {"hung": 1})


def test_a_change_does_not_shorten_the_time_that_a_slow_daemon_gets():
    m, _ = after(*READY, sm.Timer(), sm.Missed(Reason()))
    assert after(sm.ProbeRequested(), m=m) == (m, None)
    assert after(sm.Timer(), m=m)[1] is Action.PROBE


def test_being_turned_away_never_restarts():
    m, _ = after(*READY, *(sm.Timer(), sm.Blocked(Reason())) * 1000)
    assert (m.phase, m.restarts, state(m)) == (Phase.RUNNING, (), State.DEGRADED)


def test_a_forced_restart_runs_to_its_end():
    m, action = after(*READY, sm.RestartWanted(cut_off_clients=True))
    assert (action, after(sm.RestartWanted(cut_off_clients=False), m=m)) == (Action.REAP, (m, None))


def test_backoff_grows_to_a_cap_and_never_gives_up():
    m, delays = after(sm.StartWanted())[0], []
    for _ in range(5000):
        m, action = after(sm.LaunchFailed(Reason()), m=m)
        assert state(m) is State.DOWN
        delays.append(m.wake_at or 0)
        m, action = (m, action) if action else after(sm.Timer(), m=m)
        assert action is Action.LAUNCH
    assert delays == sorted(delays)
    assert (delays[0], delays[-1]) == (0, sm.MAX_BACKOFF)


def test_a_crash_loop_backs_off_until_a_daemon_lasts():
    crash = sm.Died("died"), sm.Ended(), sm.Timer(), sm.Launched(), sm.Answered(True)
    m, _ = after(*READY, *crash * 6)
    assert after(sm.Died("died"), sm.Ended(), m=m)[0].phase is Phase.WAITING
    assert after(sm.Died("died"), sm.Ended(), m=m, now=60)[1] is Action.LAUNCH


@settings(max_examples=300)
@given(st.data())
def test_any_history_keeps_the_invariants(data):
    m, pending, now = Machine(), None, 0.0
    for _ in range(data.draw(st.integers(1, 60))):
        timer = [sm.Timer()] if m.wake_at is not None else []
        event = data.draw(st.sampled_from(RESULTS.get(pending, []) * 3 + timer * 6 + OUTSIDE))
        now += data.draw(st.sampled_from([0, 0.1, 2, 1000]))
        before, (m, action) = m, step(m, event, now)
        pending = action or (pending if event in OUTSIDE else None)

        # It never stalls, and never does two things at once.
        assert (m.phase is Phase.STOPPED) + (pending is not None) + (m.wake_at is not None) == 1
        assert m.wake_at in (None, before.wake_at) or m.wake_at <= now + sm.MAX_BACKOFF
        if action is Action.REAP:  # clients are cut off on request only
            assert event in (sm.StopWanted(), sm.RestartWanted(True))
        if action is Action.RETIRE:
            assert isinstance(event, sm.Died | sm.Missed | sm.Unreachable | sm.RestartWanted)
        if before.phase in (Phase.REAPING, Phase.STOPPED) and event != sm.StartWanted():
            assert action is None
        if state(m) is State.READY:
            assert (m.phase, m.answered, m.misses) == (Phase.RUNNING, True, 0)
