"""This module prints tables: fitted to a terminal, or one row to a line in a pipe."""

import time
from collections.abc import Callable
from typing import NoReturn

from rich.console import Console, Group, RenderableType
from rich.text import Text

from mps_agent.model.errors import AgentError
from mps_agent.model.text import plain


def show(content: RenderableType) -> None:
    console = Console(highlight=False)
    if console.is_terminal:
        console.print(content, crop=False)
    else:
        print(_piped(content))


def keep_showing(content: Callable[[], RenderableType], interval: float) -> NoReturn:
    """Redraw in place on a terminal, and print again at each change in a pipe."""
    from rich.live import Live

    console = Console(highlight=False)
    last = ""
    with Live(console=console, auto_refresh=False, redirect_stdout=False) as live:
        while True:
            try:
                now = content()
            except AgentError as error:
                now = Text(plain(str(error)))
            clock = time.strftime("%Y-%m-%d %H:%M:%S")
            if console.is_terminal and not console.is_dumb_terminal:
                live.update(Group(Text(clock, "dim"), now), refresh=True)
            elif (text := _piped(now)) != last:
                print(f"{clock}\n{text}\n", flush=True)
                last = text
            time.sleep(interval)


def _piped(content: RenderableType) -> str:
    console = Console(highlight=False, width=10_000)
    with console.capture() as captured:
        console.print(content)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())
