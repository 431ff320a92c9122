"""Words things, and makes other people's text safe to show."""

from collections.abc import Iterable


def plain(text: str, limit: int = 1000) -> str:
    """Make one line with nothing in it that a terminal or a log parser would act on."""
    if len(text) > limit:
        text = text[: limit - 3] + "..."
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def sentences(cause: str, cure: str | None) -> str:
    """Join a cause, which has no full stop of its own, and its cure."""
    return f"{cause}. {cure}" if cure else cause


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")


def listing(items: Iterable[object], most: int = 8) -> str:
    words = [str(item) for item in items]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest


def duration(seconds: float) -> str:
    for size, unit in ((86400, "d"), (3600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"
