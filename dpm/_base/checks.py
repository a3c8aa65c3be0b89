"""Checks of arguments, and making their errors the same on every member."""

import hashlib
import operator
import shlex
from collections.abc import Callable
from typing import Any, TypeVar

from dpm import _core
from dpm._base.errors import UsageError, printable, refusal, to_code

_T = TypeVar("_T")
_INT_MAX = 2**31 - 1


def integer(value: Any, what: str, least: int = -_INT_MAX, most: int = _INT_MAX) -> int:
    if type(value) is int and least <= value <= most:
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise refusal(TypeError(f"{what} must be an integer, not {value!r}"))
    number = operator.index(value)
    if number < least:
        raise refusal(ValueError(f"{what} must be at least {least}, not {number}"))
    if number > most:
        raise refusal(ValueError(f"{what} must be at most {most}, not {number}"))
    return number


def text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise refusal(TypeError(f"{what} must be a string, not {value!r}"))
    return value


def words(value: str | None, what: str) -> list[str]:
    """Split a user's flags as a shell would."""
    try:
        return shlex.split(value or "")
    except ValueError as error:
        raise ValueError(f"cannot read {what} {value!r}: {str(error).lower()}") from None


def function(value: Any, what: str) -> None:
    if not callable(value):
        raise refusal(TypeError(f"{what} must be a function, not {type(value).__name__}"))


def digest(*pieces: bytes) -> int:
    total = hashlib.blake2b(digest_size=8)
    for piece in pieces:
        total.update(piece)
    return int.from_bytes(total.digest(), "little")


def agree(job: _core.Job, call: str) -> None:
    """Check that every member makes this call, spelled ``name(arguments)``."""
    call = printable(call)
    job.agree(call, digest(call.encode()))


def checked(job: _core.Job, name: str, check: Callable[[], _T]) -> _T:
    """Return ``check()``, or raise its error on every member.

    The caller must next ``agree`` on ``name``: that is where the other members get the error.
    """
    try:
        return check()
    except (TypeError, ValueError, MemoryError, UsageError) as error:
        problem = to_code(error)
    job.agree(f"{name}()", 0, 0.0, problem)
    raise AssertionError("an agreement with a problem raises")
