"""The words of a refusal: what would go wrong, in which line, and the line that mends it."""

import ast
import os
import random
import re

import numpy as np
from dpm._fingerprint import origins
from dpm._fingerprint.differences import Difference
from dpm._fingerprint.flow.libraries import GENERATORS
from dpm._fingerprint.nodes import Node

Line = tuple[str, int]
Found = list[tuple[Difference, Line]]

_AGAIN = "After a resize or a resume, dpm enters the function again"
_MOST_NAMED = 6
_STREAMS = np.random.Generator, np.random.RandomState, random.Random


def at(line: Line | None) -> str:
    return f" (line {line[1]} of {os.path.basename(line[0])})" if line else ""


def _label(part: object) -> str | None:
    """Name the declared data that a variable holds, if it does."""
    summary = part.summary if type(part) is Node else None
    if type(summary) is tuple and summary[0] in ("Array", "Rows"):
        return f"{summary[0].lower()} {summary[1]!r}"
    return summary[1] if type(summary) is tuple and summary[0] == "declared" else None


def _remedy(it: Difference) -> str:
    path, was, now = it.path, _label(it.old), _label(it.new)
    value = it.new.value if type(it.new) is Node else it.new
    if was and now:
        return (
            f"It held {was} as the loop started, but now holds {now}. Write u.swap(v) in place of "
            "u, v = v, u, and take u.local and u.padded afresh in each step"
        )
    if was:
        buffer = f", or pass buffer=lambda: {path}" * was.startswith("array")
        return f"It held {was} as the loop started. Write {path}[...] = ... to keep it so{buffer}"
    if path in GENERATORS.values() or isinstance(value, _STREAMS):
        return (
            "Draw from world.rng(seed, key=step) in each step, or keep a generator in world.state"
        )
    if attribute := re.match(r"([\w.]+)\.(\w+)", path):
        holder, name = attribute.groups()
        return f'Call world.keep("{holder}", {holder}, "{name}") before the loop'
    name = path.partition("[")[0]
    if isinstance(value, np.ndarray) and name == path:
        return (
            f'Declare it by world.array("{name}", ...), or by world.state({name}=...) if all '
            "members have the same"
        )
    return (
        f"Keep it in s = world.state({name}=...) as s.{name}, or if each member adds its own part, "
        f'in world.tally("{name}")'
    )


def _also(found: Found) -> str:
    names = list(dict.fromkeys(it.path.partition("[")[0] for it, _ in found))
    more = ", ".join(f"`{name}`" for name in names[1:_MOST_NAMED])
    scratch = f'. If it may start afresh, call world.scratch("{names[0]}")'
    return scratch + f". The same goes for {more}" * bool(more)


def steps_change(found: Found) -> str:
    it, line = found[0]
    return (
        f"the steps change `{it.path}`{at(line)}, which is not declared. {_AGAIN}, and that "
        f"change would be lost. {_remedy(it)}{_also(found)}"
    )


def skipped_code_changes(found: Found) -> str:
    it, line = found[0]
    return (
        f"a loop, a phase or a world.once that has finished changed `{it.path}`, which is used "
        f"later{at(line)}. A new process would skip that code. {_remedy(it)}{_also(found)}"
    )


def setup_differs(found: Found) -> str:
    it, line = found[0]
    if _label(it.old) and _label(it.new):
        return steps_change(found)
    name, is_plain = it.path, type(it.old) is not Node and type(it.new) is not Node
    values = f" ({it.old!r:.40} for {it.new!r:.40})" * (is_plain and type(it.old) is type(it.new))
    return (
        f"{_AGAIN}, and `{name}`{at(line)} would then have another value{values}. If it is "
        f'computed before the loop, write {name} = world.once("{name}", lambda: ...). If a loop '
        f"sets it, keep it in world.state{_also(found)}"
    )


def setup_changes(data: str, line: Line | None) -> str:
    return (
        f"the code before the loop changes {data}{at(line)}. {_AGAIN}, and would repeat that. "
        "Give first values by init=, or put that code in a function and call it by "
        "world.phase(name, fn)"
    )


def cleanup_changes(data: str, line: Line | None) -> str:
    return (
        f"a `finally`, `except` or `with` round the loop changes {data}{at(line)}. That code runs "
        "at each resize, but not for a save. Move it below the block, or use world.before_save"
    )


def setup_fails(traceback: str) -> str:
    return f"{_AGAIN}. It has tried that now, and the code before the loop failed:\n{traceback}"


def setup_destroys(act: str) -> str:
    return (
        f"{_AGAIN}, and {act}, which this job has written. Open it by world.open(path), or do "
        "that in world.once(name, fn)"
    )


def library_empties(call: ast.Call, filename: str) -> str:
    return setup_destroys(f"`{ast.unparse(call):.60}`{at((filename, call.lineno))} would empty a file")


def wrapped_steps(call: str, line: Line) -> str:
    return (
        f"`{call}` round world.steps(){at(line)} keeps a count or values of its own. {_AGAIN}, and "
        "they would start afresh. Write `for step in world.steps(n)`, look values up as "
        "values[step], and collect results in world.state"
    )


def launch_fact(origin: origins.Origin) -> str:
    name, line = origin.name, (origin.filename, origin.line)
    what = "stands for" if origin.kind == origins.COMM_WORLD else "comes from"
    return (
        f"`{name}`{at(line)} {what} the launch, and not the members of the job as it resizes. Use "
        "world.comm, world.rank and world.size, or in a helper dpm.current_world(). If the launch "
        f'is what you mean, call world.scratch("{name}")'
    )


def stale_view(name: str, data: str) -> str:
    return (
        f"world.cached({name!r}) holds memory of {data}, which moves at a resize. Build that "
        "object without world.cached, or pass it u.local in each call"
    )
