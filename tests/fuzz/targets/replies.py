"""This target gives whole probes to the text protocol, with replies that the input supplies."""

import itertools
import re

from mps_agent.model.codes import Reason
from mps_agent.model.limits import PRIORITIES, Limits
from mps_agent.mps.control import is_sendable
from mps_agent.mps.protocol import ACTIVE, FAULT, FIRST_NUMBER, FRAMINGS, INITIALIZING
from mps_agent.mps.text_protocol import TextProtocol

TOTAL = 15360
WANTED = Limits(900, 30), Limits(7680, 100), Limits()
_DEFAULTS = b"900M|30.0||30.0|900M|30.0||0|"
SEEDS = [
    _DEFAULTS,
    _DEFAULTS + b"41|" + _DEFAULTS + b"41|7G|100.0||30.0|900M|30.0|ACTIVE|50\n51",
    _DEFAULTS + b"41|" + _DEFAULTS + b"41\n42|||||||FAULT|",
    b'15G|100.0||100.0|1023 MB|2.5|Server 41 not found|1|41|Unknown command "get_server_status"',
]
FOUND = [b"0", b"0.5", b"101", b"41\n41"]


class Pipe:
    """This pipe answers each command with the next reply, framed as the front end frames it."""

    def __init__(self, replies):
        self._replies = itertools.cycle(replies)

    async def ask(self, *commands, deadline=None):
        assert all(map(is_sendable, commands))
        assert all(re.fullmatch(r"[a-z_]+( [0-9]+)*( [1-9][0-9]*M)?", each) for each in commands)
        sent = [next(self._replies) for _ in commands]
        for framing in FRAMINGS:
            numbers = range(FIRST_NUMBER, FIRST_NUMBER + len(commands) + 1)
            output = "\n".join(
                f"{framing.reply.format(number)}\n{reply}"
                for number, reply in zip(numbers, [*sent, ""], strict=True)
            )
            assert framing.replies(output[:-2], len(commands), FIRST_NUMBER) is None
            replies = framing.replies(output, len(commands), FIRST_NUMBER)
            assert replies == [each.strip() for each in sent]
        return replies


def check(data):
    replies = data.decode(errors="replace").split("|")
    for wanted in WANTED:
        protocol = TextProtocol(Pipe(replies), TOTAL)
        for _ in range(2):
            sound(finish(protocol.probe(wanted, "normal")), wanted)


def finish(coroutine):
    """Run a coroutine that never waits, without the cost of an event loop."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("the probe waits for something other than the pipe")


def sound(reading, wanted):
    for limits in (reading.defaults, *(server.limits or Limits() for server in reading.servers)):
        assert limits.memory_mib is None or 1 <= limits.memory_mib <= TOTAL
        assert limits.thread_percentage is None or 1 <= limits.thread_percentage <= 100
    for server in reading.servers:
        assert server.state in (INITIALIZING, ACTIVE, FAULT)
        assert 0 < server.pid < 2**31
        assert all(0 <= pid < 2**31 for pid in server.clients)  # 0 is in another PID namespace
    assert len({server.pid for server in reading.servers}) == len(reading.servers)
    assert reading.mismatch or reading.in_force == wanted
    assert reading.priority in (None, *PRIORITIES)
    assert all(
        text.isprintable() for text in ((reading.mismatch or Reason()).message, *reading.repaired)
    )
