"""This module looks users up. That can block, where they come from a directory service."""

import contextlib
import pwd


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def is_user(name: str) -> bool:
    with contextlib.suppress(KeyError, ValueError):
        return bool(pwd.getpwnam(name))
    return False
