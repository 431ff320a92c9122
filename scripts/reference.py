"""Rewrites the end of docs/reference.md from the code: every metric, command and option."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from mps_agent.cli.app import build
from mps_agent.metrics import METRICS

PAGE = Path(__file__).parents[1] / "docs/reference.md"
MARK = "<!-- The rest is written by `make reference`. -->\n"


def lines() -> Iterator[str]:
    yield "\n## Metrics\n\nAll but the last have the label `group`.\n"
    yield "| Metric | Meaning |\n|---|---|"
    outcomes = "admitted, refused, unavailable or error"
    webhook = {"admissions_total": f"The webhook's answers, by operation and outcome: {outcomes}."}
    yield from (f"| `mps_agent_{name}` | {text} |" for name, text in (METRICS | webhook).items())

    commands: dict[str, Any] = typer.main.get_command(build()).commands
    users: dict[tuple[str, str], list[str]] = {}
    yield "\n## Commands\n\n`--help` has more on each, with examples.\n"
    yield "| Command | Job |\n|---|---|"
    for name, command in commands.items():
        words = [p.metavar for p in command.params if p.param_type_name == "argument"]
        yield _row(f"`{' '.join([name, *words])}`", command.help.partition("\n")[0])
        for option in (p for p in command.params if p.param_type_name == "option"):
            users.setdefault(_describe(option), []).append(name)

    yield "\n## Options\n\n| Option | Of | Meaning |\n|---|---|---|"
    for (spelling, text), names in sorted(users.items()):
        yield _row(f"`{spelling}`", ", ".join(names), text)


def _describe(option: Any) -> tuple[str, str]:
    value = option.metavar or "|".join(getattr(option.type, "choices", ()))
    default = ""
    if option.default not in (None, False) and "Default:" not in option.help:
        default = f" Default: {option.default}."
    spelling = " / ".join([option.opts[0], *option.secondary_opts])
    return f"{spelling} {value}".strip(), option.help + default


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def page() -> str:
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n".join(lines()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
