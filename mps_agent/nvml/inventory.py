"""Keeps the one inventory of a machine's GPUs, by UUID, and gives each its number.

The number is what the name gpuN, `--gpu N` and `[gpu.N]` refer to. It stays with its GPU when
NVML's indexes shift, because containers keep that GPU's `pipe/` mounted.
"""

import asyncio
import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from mps_agent.model.errors import AgentError
from mps_agent.model.gpu import Gpu
from mps_agent.nvml.api import Gpus, NoSuchGpu
from mps_agent.service.deadlines import SingleFlight, within
from mps_agent.service.tasks import all_tasks

T = TypeVar("T")
DEADLINE = 60.0  # without persistence mode the driver takes seconds per GPU
LATE_AFTER = 0.5  # after the first usable GPU


async def ask(
    function: Callable[..., T],
    *args: Any,
    deadline: float = DEADLINE,
    calls: SingleFlight | None = None,
) -> T:
    """Make one call to NVML, which may hang. Calls that share `calls` cost one thread at most."""
    while True:
        try:
            return await (calls or SingleFlight()).run(deadline, function, *args)
        except BlockingIOError:
            await asyncio.sleep(0.1)  # no thread is to be had just now
        except TimeoutError:
            raise AgentError(
                f"NVML does not answer within {deadline:.0f} s", "Look for Xid errors in `dmesg`."
            ) from None


class Inventory:
    """An inventory has every GPU that NVML has described, also those that have gone since."""

    def __init__(self, nvml: Gpus, deadline: float = DEADLINE) -> None:
        self.total = 0
        self.found: dict[str, Gpu] = {}  # each under NVML's index when it was found
        self.numbers: dict[str, int] = {}
        # These are by index or UUID, and are good only while the number of GPUs stays the same.
        self.lookups: dict[int | str, asyncio.Task[Gpu]] = {}
        self._nvml = nvml
        self._deadline = deadline
        self._calls: dict[object, SingleFlight] = defaultdict(SingleFlight)

    async def look(self, names: Sequence[int | str] = ()) -> bool:
        """Look up the named GPUs, or all, and say whether that opened any.

        Each has a thread of its own, so that a sick one delays no other. This returns soon after
        one is usable, and a later answer still gets into `found`.
        """
        total = await self._ask(self._nvml.count)
        if total != self.total:
            self.total = total
            self.lookups = {}
        current = {name for gpu in self.answers(list(self.lookups))[0] for name in _names(gpu)}
        new = {
            name: all_tasks.spawn(self._describe(name))
            for name in names or range(total)
            if name not in current and self._is_worth_asking(name)
        }
        self.lookups |= new
        pending = set(new.values())
        while pending and all(gpu.blocker for gpu in self.answers(names)[0]):
            _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        await within(LATE_AFTER, pending)
        return any(each.done() and not each.exception() for each in new.values())

    async def follow_layouts(self, uuids: Collection[str]) -> None:
        """Describe these cards again, since their MIG mode and their instances can change."""

        async def follow(uuid: str) -> None:
            with contextlib.suppress(AgentError):  # the last layout stands, and its groups report
                gpu = await self._ask(self._nvml.describe, uuid)
                before = self.found[uuid]
                if (gpu.mig, gpu.instances) != (before.mig, before.instances):
                    self.found[uuid] = replace(gpu, index=before.index)

        await within(LATE_AFTER, [all_tasks.spawn(follow(uuid)) for uuid in uuids])

    def answers(self, names: Sequence[int | str]) -> tuple[list[Gpu], list[BaseException]]:
        """Return those of the named GPUs, or of all, that NVML has described, and the failures."""
        names = names or range(self.total)
        done = {name: each for name, each in self.lookups.items() if each.done()}
        failures = {name: error for name, each in done.items() if (error := each.exception())}
        gpus = {each.result().uuid: each.result() for n, each in done.items() if n not in failures}
        return (
            [gpu for gpu in gpus.values() if not _names(gpu).isdisjoint(names)],
            [error for name, error in failures.items() if name in names],
        )

    def numbered(self, numbers: Mapping[str, int]) -> list[Gpu]:
        """Return the GPUs with their numbers in place of NVML's indexes."""
        gpus = renumber(list(self.found.values()), numbers, self.total)
        self.numbers = {gpu.uuid: gpu.index for gpu in gpus}
        return gpus

    async def close_handles(self) -> None:
        await self._ask(self._nvml.release, "")

    def _is_worth_asking(self, name: int | str) -> bool:
        """With the same number of GPUs, one that was not there is still not there."""
        if (last := self.lookups.get(name)) is None:
            return True
        return last.done() and not isinstance(last.exception(), NoSuchGpu | None)

    async def _describe(self, name: int | str) -> Gpu:
        gpu = await self._ask(self._nvml.describe, name)
        self.found.setdefault(gpu.uuid, gpu)
        return gpu

    async def _ask(self, function: Callable[..., T], *args: Any) -> T:
        return await ask(function, *args, deadline=self._deadline, calls=self._calls[args])


def _names(gpu: Gpu) -> set[int | str]:
    return {gpu.index, gpu.uuid}


def renumber(gpus: Sequence[Gpu], numbers: Mapping[str, int], total: int) -> list[Gpu]:
    """Give each GPU the number that it had. A new one gets NVML's index, or else a free number."""
    numbered: dict[int, Gpu] = {}
    for gpu in sorted(gpus, key=lambda gpu: (gpu.uuid not in numbers, gpu.index)):
        own = numbers.get(gpu.uuid)
        taken = numbered.keys() | set(numbers.values()) - {own}
        # Numbers below `total` may belong to GPUs that have not answered yet.
        choices = itertools.chain([gpu.index if own is None else own], itertools.count(total))
        number = next(each for each in choices if each not in taken)
        numbered[number] = replace(gpu, index=number)
    return [numbered[number] for number in sorted(numbered)]
