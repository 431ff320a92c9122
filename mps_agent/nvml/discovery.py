"""Finds the GPUs to supervise. Each is read in its own thread, so a sick one delays no other."""

import asyncio
from collections.abc import Iterable, Sequence

from mps_agent.linux.logs import log
from mps_agent.linux.waiting import in_thread, within
from mps_agent.model.errors import AgentError, UsageError
from mps_agent.model.gpu import Gpu, Gpus
from mps_agent.nvml.device import answer

STRAGGLER_AFTER = 0.5


async def discover(
    source: Gpus, named: Sequence[int | str], known: Sequence[Gpu] = ()
) -> tuple[list[Gpu], list["asyncio.Task[Gpu | None]"]]:
    """The suitable GPUs that have answered, and those that are still to.

    Those in `known` are not asked again: one may be stopped for a reset.
    """
    total = await answer(in_thread(source.count))
    if not total:
        raise AgentError(
            "NVML shows no GPU. Check `nvidia-smi -L`; in a container, NVIDIA_VISIBLE_DEVICES."
        )
    blockers: list[str] = []

    async def look(which: int | str) -> Gpu | None:
        if same := [gpu for gpu in known if which in (gpu.index, gpu.uuid)]:
            return same[0]
        try:
            gpu = await answer(in_thread(source.describe, which))
            if gpu.blocker:
                raise UsageError(gpu.blocker)
        except AgentError as error:
            if named and isinstance(error, UsageError):
                raise
            if started:
                log.warning("skipping a GPU: %s", error)
            blockers.append(str(error))
            return None
        return gpu

    started = False
    tasks = [asyncio.create_task(look(which)) for which in named or range(total)]
    try:
        for task in asyncio.as_completed(tasks):
            if await task:
                break
        await within(STRAGGLER_AFTER, tasks)
        found = [gpu for task in tasks if task.done() and (gpu := task.result())]
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise
    if not found or (named and blockers):
        raise AgentError(" ".join(sorted(blockers)))
    for blocker in sorted(blockers):
        log.warning("skipping a GPU: %s", blocker)
    started = True
    return found, [task for task in tasks if not task.done()]


async def refuse_unknown(source: Gpus, names: Iterable[int | str], found: Sequence[Gpu]) -> None:
    """A misspelt UUID would leave its GPU with the defaults. A sick GPU is no reason to refuse."""
    for name in set(names) - {each for gpu in found for each in (gpu.index, gpu.uuid)}:
        call = in_thread(source.describe, name)
        if await within(STRAGGLER_AFTER, [call]) and isinstance(call.exception(), UsageError):
            raise UsageError(f"[gpu.{name}]: {call.exception()}")
