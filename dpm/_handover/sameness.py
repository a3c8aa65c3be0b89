"""Telling whether a successor's script has come to the same call as the old launch's.

A spawned process is given the owner's globals, but a successor makes its own. So those count too.
"""

from collections.abc import Callable
from typing import Any

from dpm._checkpoint import code, identity


def describe(fn: Callable[..., Any], arguments: dict[str, Any]) -> identity.Call | None:
    """What cannot be outlined only stands in the way of a handover, and gives None."""
    try:
        roots = [fn, *arguments.values()]
        used = {f"the global {name}": value for name, value in code.globals_of(roots).items()}
        outline = identity.outline_quickly({"the function": fn} | arguments | used)
        return identity.Call(outline, code.checksums(roots))
    except Exception:
        return None


def find_difference(old: identity.Call | None, new: identity.Call | None) -> str | None:
    if old is None or new is None:
        return "the function's arguments or globals cannot be compared"
    if changed := code.find_changes(old.code, new.code):
        return f"the code of {changed} has changed since the job began"
    difference = identity.difference(old.identity, new.identity)
    return f"its call of dpm.run differs: {difference}" if difference else None
