"""The canary is a short-lived client. It joins as a tenant does, and makes a context.

With a share of its own, it also reads what CUDA shows it, and tries to exceed that share.
"""

import contextlib
import os
import re
import signal
from collections.abc import Iterator

from msgspec import Struct

from mps_agent.linux import syscalls
from mps_agent.linux.process import Process
from mps_agent.model.limits import Limits
from mps_agent.model.paths import ContainerMounts, GroupPaths
from mps_agent.model.text import plain
from mps_agent.mps.programs import Programs

OUT_OF_MEMORY = 2
EXCESS_MIB = 2  # CUDA allocates in steps of this size
_MAX_OUTPUT = 1 << 16


class Outcome(Struct, frozen=True):
    """What became of a canary. Without a hang or an error, it has made a context."""

    hung: bool = False
    error: str | None = None
    sms: int = 0
    free_mib: int | None = None
    exceeded_its_share: bool | None = None  # None if it did not try


def commands(uid: int, share: Limits) -> list[str]:
    tries = ["free", f"allocate {share.memory_mib + EXCESS_MIB}"] if share.memory_mib else []
    return ["tether", f"become {uid}", "start", *tries]


def interpret(asked: list[str], output: str) -> Outcome:
    """Read a canary's answers, among whatever else CUDA or Python have printed."""
    replies = iter(re.findall(r"^([0-9]{1,9}) ([0-9]{1,18})$", output, re.MULTILINE))
    values = {}
    for name in (command.split()[0] for command in asked):
        if not (reply := next(replies, None)):
            last_words = output.strip().rpartition("\n")[2]
            return Outcome(error=f"the canary ended early: {plain(last_words, 200) or 'silently'}")
        result, values[name] = map(int, reply)
        if (name, result) == ("allocate", OUT_OF_MEMORY):
            return Outcome(sms=values["start"], free_mib=values["free"], exceeded_its_share=False)
        if result:
            return Outcome(error=f"CUDA gave the canary error {result}")
    exceeded = True if "allocate" in values else None
    return Outcome(sms=values["start"], free_mib=values.get("free"), exceeded_its_share=exceeded)


class Canary(Struct, frozen=True):
    process: Process
    asked: list[str]
    output: int

    @property
    def outcome(self) -> Outcome:
        """What it has found, once it has ended."""
        return interpret(self.asked, os.pread(self.output, _MAX_OUTPUT, 0).decode(errors="replace"))


@contextlib.contextmanager
def running(
    programs: Programs,
    paths: GroupPaths,
    gpu_uuid: str,
    uid: int,
    share: Limits,
    mounts: ContainerMounts | None,
) -> Iterator[Canary]:
    """Run a canary through the tenants' directory, and end it if it is still there afterwards.

    It also ends with the agent, since a later agent would take a hung one for a real client.
    """
    env = programs.environment(paths.pipe) | {"CUDA_VISIBLE_DEVICES": gpu_uuid} | share.variables()
    argv = programs.cuda
    if mounts:  # it needs its server's /dev/shm, as any client does
        argv = ("/usr/bin/env", *mounts.launcher, *argv)
    asked = commands(uid, share)
    stdin, tether = os.pipe()
    with open(stdin), open(tether, "w") as lines, open(syscalls.memfd_create("canary")) as output:
        print(*asked, "exit", sep="\n", file=lines, flush=True)
        process = Process.spawn(argv, env, stdin, output.fileno())
        try:
            yield Canary(process, asked, output.fileno())
        finally:
            process.send(signal.SIGKILL)
