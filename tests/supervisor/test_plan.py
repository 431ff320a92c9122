"""The one rule for every way of starting."""

from hypothesis import given, settings
from hypothesis import strategies as st

from mps_agent.supervisor.plan import (
    Adopt,
    Create,
    Existing,
    Obstacle,
    Remove,
    Rename,
    Retire,
    Wait,
    plan,
)

UUIDS, NAMES = ("GPU-a", "GPU-b", "GPU-c"), ("x", "y", "z", "w")


def ours(name, uuid, **state):
    return Existing(name, uuid, supervised=True, **state)


def test_groups_in_their_place_need_nothing():
    assert plan({"GPU-a": "x"}, [ours("x", "GPU-a", has_clients=True, mounted=True)]) == []


def test_adoption_needs_no_word_of_what_is_wanted():
    left = [Existing("x", "GPU-a", running=True), Existing("y", "GPU-b")]
    assert plan({}, left) == [Adopt("GPU-a", "x")]


def test_a_swap_waits_for_both_gpus_and_then_moves_both_directories():
    wanted = {"GPU-a": "y", "GPU-b": "x"}
    assert plan(wanted, [ours("x", "GPU-a", has_clients=True), ours("y", "GPU-b")]) == [
        Wait("GPU-a", "y", Obstacle.CLIENTS),
        Wait("GPU-b", "x", Obstacle.NAME_TAKEN),
    ]
    steps = plan(wanted, [ours("x", "GPU-a"), ours("y", "GPU-b")])
    assert steps[-2:] == [Adopt("GPU-a", "y"), Adopt("GPU-b", "x")]


def test_a_missing_gpus_files_step_aside_and_a_dropped_ones_go():
    wanted = {"GPU-b": "x"}
    assert plan(wanted, [Existing("x", "GPU-a", stopped=True)]) == [
        Rename("x", "GPU-a"),
        Create("GPU-b", "x"),
    ]
    assert plan(wanted, [Existing("x", "GPU-a", dropped=True)]) == [
        Remove("x"),
        Create("GPU-b", "x"),
    ]


def test_a_dropped_group_ends_though_a_mount_keeps_its_directory():
    assert plan({}, [ours("x", "GPU-a", dropped=True, mounted=True)]) == [Retire("x")]


@st.composite
def hosts(draw):
    chosen = draw(st.lists(st.sampled_from(UUIDS), unique=True))
    wanted = dict(zip(chosen, draw(st.permutations(NAMES)), strict=False))
    existing, supervised = [], set()
    for name in draw(st.lists(st.sampled_from(NAMES + UUIDS), unique=True, max_size=5)):
        uuid = name if name in UUIDS else draw(st.sampled_from([*UUIDS, None]))
        words = draw(st.sets(st.sampled_from(["ours", "busy", "stopped", "mounted", "dropped"])))
        is_ours = "ours" in words and uuid not in (None, *supervised)
        supervised |= {uuid} if is_ours else set()
        each = Existing(
            name,
            uuid,
            foreign=uuid is None and "ours" in words,
            supervised=is_ours,
            dropped="dropped" in words and uuid not in wanted,
            running="busy" in words and not is_ours,
            has_clients="busy" in words and is_ours,
            stopped="stopped" in words and uuid is not None,
            mounted="mounted" in words,
        )
        existing.append(each)
    return wanted, existing


@settings(max_examples=1500)
@given(hosts())
def test_no_plan_harms_a_client_or_leaves_a_gpu_without_a_word(host):
    wanted, existing = host
    directories = {each.name: each for each in existing}
    groups = {each.uuid: each.name for each in existing if each.supervised}
    waiting = set()
    for step in plan(wanted, existing):
        match step:
            case Retire(name):
                assert not directories[name].has_clients
                del groups[directories[name].uuid]
            case Remove(name) | Rename(name):
                each = directories.pop(name)
                assert not (each.foreign or each.running or each.mounted or name in groups.values())
                if isinstance(step, Rename):
                    assert directories.setdefault(step.new_name, each) is each
            case Adopt(uuid, name):
                assert directories[name].uuid == uuid
                assert uuid not in groups
                groups[uuid] = name
            case Create(uuid, name):
                assert name not in directories or directories[name].uuid is None
                groups[uuid] = name
            case Wait(uuid):
                waiting.add(uuid)
    for uuid, name in wanted.items():
        assert groups.get(uuid) == name or uuid in waiting
        assert uuid in groups or uuid not in {each.uuid for each in existing}
