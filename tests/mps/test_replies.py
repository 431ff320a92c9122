"""From the daemon's replies and log lines to a verdict, for cases that need a GPU to happen."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import astuple

from mps_agent.model.limits import Limits
from mps_agent.mps.log import (
    ClientArrived,
    ClientQueued,
    ClientRefused,
    GpuFault,
    NoteReader,
    ServerFailed,
    without_noise,
)
from mps_agent.mps.protocol import FRAMINGS, Reading, Server
from mps_agent.mps.text_protocol import interpret, parse_pids, read_limits
from mps_agent.supervisor.health import Health, observe, problem

WANTED = Limits(7547, 50)


def lines(*texts):
    return "".join(f"[2026-01-02 03:04:05.678 Control  4114] {text}\n" for text in texts)


def scope(memory="7G", threads="50.0", **others):
    both = {"memory": memory, "threads": threads}
    return both | {f"{key} before": value for key, value in both.items()} | others


def trouble(health, now):
    reason = problem(health, now)
    return reason and reason.message


def reading(server, last=None):
    return interpret({None: scope(servers="9"), 9: server}, WANTED, 15360, last)


@pytest.mark.parametrize(
    ("memory", "threads", "wanted", "expected"),
    [
        ("7G", "50.0", WANTED, WANTED),
        ("7547M", "50.0", WANTED, WANTED),
        ("6G", "100.0", WANTED, Limits(6144, None)),
        ("1022M", "25.0", Limits(1023, 25), Limits(1022, 25)),
        ("", "100.0", Limits(), Limits()),
        ("15G", "100.0", Limits(), Limits()),
        ("15G", "100.0", Limits(15360, 100), Limits(15360, 100)),
        ("", "", WANTED, None),
        ("Server 9 not found", "Server 9 not found", WANTED, None),
    ],
)
def test_read_back_is_compared_at_the_daemons_precision(memory, threads, wanted, expected):
    assert read_limits(memory, threads, wanted, 15360) == expected


def test_a_server_that_ignores_its_limit_is_shown_as_it_is():
    found = reading(scope(memory="2G", state="ACTIVE"))
    assert found.in_force == Limits(2048, 50)
    assert "reads back 2048 MiB" in trouble(observe(Health(), found, [], {}, 0), 0)


def test_a_busy_server_keeps_its_clients():
    first = reading(scope(state="ACTIVE", clients="41\n42"))
    assert reading(scope("", "", state="ACTIVE", clients=""), first).servers[0].clients == (41, 42)


def test_without_get_server_status_a_fault_lasts_until_its_clients_have_left():
    def seen(clients):
        return reading(scope(state='Unknown command "get_server_status"', clients=clients))

    h = observe(Health(), seen("41\n42"), [], {}, 0)
    assert (h.servers[0].state, trouble(h, 0)) == ("ACTIVE", None)
    notes = NoteReader().read(lines("Client process 41 encountered a fatal GPU error."))
    h = observe(h, seen("42"), notes, {}, 1)
    assert "FAULT (Client process 41" in trouble(h, 1)
    assert trouble(observe(h, seen("43"), [], {}, 2), 2) is None


def test_a_server_that_failed_to_start_is_no_gpu_fault():
    failed = Reading(WANTED, WANTED, (Server(9, "FAULT", None),))
    h = observe(Health(), failed, [ServerFailed("no device")], {}, 0)
    assert trouble(h, 0) == "the MPS server fails: no device"


def test_a_queued_client_that_gave_up_is_forgotten():
    busy = Reading(WANTED, WANTED, (Server(9, "ACTIVE", WANTED, (41,)),))
    h = observe(Health(), busy, [ClientQueued(50, 1000)], {9: 0, 50: 1000}, 0)
    assert trouble(h, 0) is None
    assert "uid 1000 is waiting" in trouble(h, 5)
    assert trouble(observe(h, busy, [], {9: 0}, 6), 6) is None


def test_log_lines_become_notes_but_echoed_commands_do_not():
    reader = NoteReader()
    assert reader.read(lines("Failed to start : unknown error")) == []
    assert reader.read(
        lines(
            "Server 7 exited with status 1",
            "Server 8 exited with status 0",
            "Cmd:Server 7 exited with status 1",
            'Unknown command "Client encountered a fatal GPU error"',
            "NEW CLIENT 41 from user 5: Server is not ready, push client to pending list",
            "NEW CLIENT 42 from user 5: Server already exists",
            "Server is handling a fatal GPU error.",
        )
    ) == [
        ServerFailed("unknown error", "Check `nvidia-smi` and `dmesg`."),
        ClientQueued(41, 5),
        ClientArrived(42),
        GpuFault("Server is handling a fatal GPU error"),
    ]


def test_each_cause_of_a_failed_server_is_named_with_its_cure():
    text = Path(__file__).with_name("server-failures.log").read_text()
    shm, memory, platform, refusal = NoteReader().read(text)
    assert "Free space there" in shm.cure and "/dev/shm" in shm.cause
    assert "out of memory" in memory.cause and "nvidia-smi" in memory.cure
    assert "not supported" in platform.cause and "passed-through GPU" in platform.cure
    assert refusal == ClientRefused("Maximum number of clients (48) reached.")
    assert without_noise(text).splitlines() == text.splitlines()[:-2]


@pytest.mark.parametrize("framing", FRAMINGS)
def test_a_batch_counts_only_if_every_marker_came_back(framing):
    first, second, third = (framing.reply.format(number) for number in (7, 8, 9))
    output = f"{first}\n{second}\n1\n2\n{third}\n"
    assert framing.replies(output, 2, 7) == ["", "1\n2"]
    assert framing.replies(output, 3, 7) is None
    assert framing.replies("", 0, 7) is None


FRAGMENTS = st.sampled_from(
    [b"Server ", b" exited with status ", b"NEW CLIENT ", b" from user ", b": Server is not",
     b"Failed to start :", b"9" * 5000, b"7", b"G", b"M", b"\n", b".", lines("").encode()[:-1]]
)  # fmt: skip
GARBAGE = st.lists(st.binary() | FRAGMENTS).map(lambda p: b"".join(p).decode(errors="replace"))


@given(GARBAGE, GARBAGE)
def test_parsers_take_any_bytes(one, two):
    assert all(0 <= pid < 10**9 for pid in parse_pids(one))
    limits = read_limits(one, two, WANTED, 15360)
    assert limits is None or (limits.memory_mib or 0) <= 15360
    reader = NoteReader()
    notes = reader.read(f"{one}\nFailed to start server {two}\n")
    texts = [value for note in notes for value in astuple(note) if isinstance(value, str)]
    assert texts
    assert all(text.isprintable() for text in [*texts, reader.last_line])
    assert reading(scope(one, two, state=one, clients=two)).defaults == WANTED
