"""This module reads the agent's own JSON files, and refuses those that it cannot trust."""

import itertools
import os
from pathlib import Path
from typing import TypeVar

import msgspec

from mps_agent.linux.files import read_live
from mps_agent.linux.shortage import raise_if_shortage
from mps_agent.model.errors import AgentError

T = TypeVar("T")
VERSION = 1


class BadFile(AgentError):
    """A file is there, but cannot be used. The message names it."""


class _Versioned(msgspec.Struct):
    version: int = VERSION


def read_document(path: Path, shape: type[T], limit: int) -> tuple[T, bool]:
    """Return a file's content, and whether its writer is alive.

    Raises BadFile, FileNotFoundError, or the OSError of a shortage.
    """
    try:
        data, alive = read_live(path, limit)
        version = msgspec.json.decode(data, type=_Versioned).version
        if version != VERSION:
            raise BadFile(f"{path} has format {version}; read it with a newer mps-agent")
        return msgspec.json.decode(data, type=shape), alive
    except (FileNotFoundError, NotADirectoryError) as error:
        raise FileNotFoundError(error.errno, error.strerror, path) from None
    except OSError as error:
        raise_if_shortage(error)
        raise BadFile(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise BadFile(f"{path} is corrupt: {error}") from None


def set_aside(path: Path) -> None:
    """Rename a bad file that is about to be replaced, so that what it holds is not lost."""
    names = (path.with_name(f"{path.name}.unread.{n}") for n in itertools.count(1))
    if os.path.lexists(path):
        path.rename(next(name for name in names if not os.path.lexists(name)))
