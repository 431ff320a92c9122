"""This module marks where each reply in a batch ends. It does no I/O.

The front end exits 0 whether a command worked, failed or never arrived, and its replies have no
delimiter. So around each command goes one whose reply repeats a number of our choosing, which both
frames the reply and proves delivery.
"""

from collections.abc import Sequence

from msgspec import Struct

FIRST_NUMBER = 900_000_000  # far above any pid, and within an int
NUMBERS = 99_000_000


class Framing(Struct, frozen=True):
    """A framing is one way to make the daemon repeat a number."""

    command: str
    reply: str

    def batch(self, commands: Sequence[str], first: int) -> str:
        """Return the front end's input, whose markers count up from `first`."""
        markers = [self.command.format(first + n) for n in range(len(commands) + 1)]
        lines = [line for pair in zip(markers, commands, strict=False) for line in pair]
        return "\n".join([*lines, markers[-1], ""])

    def replies(self, output: str, commands: int, first: int) -> list[str] | None:
        """Return the text between consecutive markers, or None unless every marker came back."""
        parts = []
        for number in range(first, first + commands + 1):
            part, marker, output = output.partition(self.reply.format(number))
            if not marker:
                return None
            parts.append(part.strip())
        return parts[1:]


# Every daemon must answer a question about a server that does not exist. Its echo of an unknown
# word is known only up to driver 555, and so is the second choice.
FRAMINGS = (
    Framing("get_client_list {}", "Server {} not found"),
    Framing("agent-mark-{}", 'Unknown command "agent-mark-{}"'),
)
# What markers leave in the daemon's log.
NOISE = r'Server 9[0-9]{8} not found|(?:Cmd: ?|Unknown command ")agent-mark-.*'
