"""The command line on a real pseudo-terminal of 80 columns, and in a pipe."""

import contextlib
import fcntl
import os
import pty
import re
import struct
import subprocess
import termios
from signal import SIGINT, SIGKILL

import pytest

from mps_agent import __version__
from mps_agent.cli.app import COMMANDS
from tests.testbed.rig import MPS_AGENT
from tests.testbed.waiting import eventually

ESCAPE = re.compile(r"\x1b\[[0-9;?]*[a-zA-Z]")


class Terminal:
    def __init__(self, rig, *words, **env):
        self._fd, device = pty.openpty()
        fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("HHHH", 50, 80, 0, 0))
        os.set_blocking(self._fd, False)
        ends = dict.fromkeys(("stdin", "stdout", "stderr"), device)
        self.process = rig.start(*words, env={"TERM": "xterm", **env}, **ends)
        os.close(device)
        self._seen = b""

    def read(self):
        with contextlib.suppress(OSError):
            while data := os.read(self._fd, 65536):
                self._seen += data
        return self._seen.decode(errors="replace")

    def finish(self):
        eventually(lambda: self.read() and self.process.poll() is not None)
        with open(self._fd):
            return self.read()


def widest(text):
    return max(map(len, ESCAPE.sub("", text).splitlines()))


def test_every_command_has_help_that_fits(sim):
    for command in COMMANDS:
        text = Terminal(sim, command, "--help").finish()
        for_charts = command in ("reserve", "webhook", "node", "device-plugin", "dra")
        assert widest(text) <= 80, text
        assert ("Example" in text or for_charts) is True, text
    assert sim.cli("--version").stdout == f"mps-agent {__version__}\n"


@pytest.mark.parametrize("words", [["status"], ["status", "g" * 36], ["doctor"]])
def test_colour_is_for_terminals_that_want_it(sim, words):
    sim.start("run", "--group", "g" * 36, "--memory-limit=25%")
    sim.wait("ready", "g" * 36)
    sim.client(group="g" * 36)
    colour = re.compile(r"\x1b\[(1;)?3[1-3]m")
    shown = Terminal(sim, *words).finish()
    assert bool(colour.search(shown)) is True
    assert widest(shown) <= 80
    assert not colour.search(Terminal(sim, *words, NO_COLOR="1").finish())
    assert "\x1b" not in sim.cli(*words).stdout


def test_watch_follows_changes(sim):
    agent = sim.run()
    terminal, piped = Terminal(sim, "status", "--watch"), sim.start("status", "--watch")
    lines = sim.start("status", "--watch", "--json")
    eventually(lambda: "ready" in terminal.read())
    piped.says("ready")
    agent.stop(SIGKILL)
    eventually(lambda: "unsupervised" in terminal.read())
    piped.says("unsupervised")
    lines.says('"state":"unsupervised"')
    terminal.process.send_signal(SIGINT)
    assert "Traceback" not in terminal.finish()
    assert "\x1b" not in piped.output


def test_a_closed_pipe_is_no_error(sim):
    sim.run()
    for words in ("status", "logs gpu0", "doctor"):
        script = f"{MPS_AGENT} {words} | true"
        assert subprocess.run(script, shell=True, env=sim.env, capture_output=True).stderr == b""


def test_bash_completes_commands_and_groups(sim):
    def completions(line):
        words = {"COMP_WORDS": f"mps-agent {line}", "COMP_CWORD": str(len(line.split()))}
        return sim.cli(env={"_MPS_AGENT_COMPLETE": "complete_bash", **words}).stdout.split()

    sim.run()
    assert (completions("doc"), completions("restart g")) == (["doctor"], ["gpu0"])
    script = f"{MPS_AGENT} --show-completion; true"
    assert b"complete " in subprocess.check_output(["bash", "-c", script], env=sim.env)
