"""The files that the steps of a job with saves read, and that repeated steps must find again."""

import ast
import functools
import os
from collections.abc import Callable

from dpm._base.errors import UsageError
from dpm._files.audit import Act, Verb
from dpm._files.inputs import ANY, Digests, Place, date, digest, is_newer
from dpm._files.outputs import Outputs
from dpm._files.protection import versions_at
from dpm._fingerprint import sources

_WRITING_METHODS = {"write", "writelines", "seek", "truncate", "flush", "close", "fileno"}


def _is_write(file: sources.File, use: ast.Name) -> bool:
    """Whether that use of an open file or a memory map owes nothing to its content."""
    match holder := file.parents[use]:
        case ast.Attribute(_, "seek"):  # but not to the end
            return len(getattr(file.parents[holder], "args", ())) == 1
        case ast.Attribute(_, method):
            return method in _WRITING_METHODS
        case ast.Subscript(_, _, ast.Store()):
            return not isinstance(file.parents[holder], ast.AugAssign)
        case ast.Call(ast.Attribute(_, "tofile")):
            return True
    return not isinstance(use.ctx, ast.Load) and not isinstance(holder, ast.AugAssign)


@functools.lru_cache(maxsize=256)
def _is_only_written(filename: str, line: int) -> bool:
    """Whether the source shows that the program only writes to what that line opens."""
    if (file := sources.file_named(filename)) is None:
        return False
    targets = list[ast.expr]()
    for node in file.parents:
        match node:
            case ast.withitem(call, ast.expr() as target) | ast.Assign([target], call):
                targets += [target] * (call.lineno <= line <= (call.end_lineno or 0))
    for target in targets:
        if isinstance(target, ast.Subscript):
            continue
        scope = next(it for it in file.around(target) if isinstance(it, sources.Definition))
        uses = [it for it in ast.walk(scope) if isinstance(it, ast.Name)]
        if not isinstance(target, ast.Name) or not all(
            _is_write(file, it) for it in uses if it.id == target.id
        ):
            return False
    return bool(targets)


def _refuse(problem: str, remedy: str, name: str) -> UsageError:
    return UsageError(
        f"{problem}. A resume or a recovery repeats the steps since the save, and they would not "
        f"find it as they did. {remedy}. If a repeat does no harm, call "
        f'world.scratch("{os.path.relpath(name)}")'
    )


class Steps:
    """Notes their inputs, and finds a file in which they keep state that no checkpoint holds."""

    def __init__(self, is_scratch: Callable[[str], bool]) -> None:
        self._is_scratch = is_scratch
        self._place: Place = ()
        self._written: set[str] = set()  # by the present step
        # By a step that had not written it, with the name and the lines.
        self._read: dict[str, tuple[str, tuple[int, ...]]] = {}
        self._inputs: Digests = {}

    def hear(self, act: Act, place: Place, outputs: Outputs) -> None:
        if act.path.endswith(".py"):  # code is compared as code
            return
        if place != self._place:
            self._place, self._written = place, set()
        if act.verb is not Verb.READ:
            self._require_repeatable(act, outputs)
            self._written.add(act.path)
        elif not (act.is_copying or act.path in self._written or self._is_scratch(act.name)):
            self._note_reading(act, outputs)

    def _note_reading(self, act: Act, outputs: Outputs) -> None:
        name = act.name
        if not os.path.exists(act.path):
            return
        lines = self._read.get(act.path, (name, ()))[1]
        self._read[act.path] = name, tuple(dict.fromkeys([*lines, act.lines[0][1]]))
        old = self._inputs.get(name) or outputs.read_in_steps.get(name)
        if old != ANY and (old or not is_newer(name, outputs.input_date)):
            new = digest(name)
            self._set_digest(name, new if old in (None, new) else ANY, outputs)

    def _set_digest(self, name: str, new: str, outputs: Outputs) -> None:
        """A file that changes under the running job steers it, or is its own."""
        self._inputs[name] = new
        if outputs.read_in_steps.get(name) != new:
            outputs.news.read_in_steps[name] = new

    def _require_repeatable(self, act: Act, outputs: Outputs) -> None:
        name, lines = self._read.get(act.path, (act.name, ()))
        if self._is_scratch(name):
            return
        remedy = "Keep those values in world.state and only write the file"
        if lines and act.verb in (Verb.EMPTY, Verb.REPLACE):
            remedy += ", or append to it by world.open(path)"
            raise _refuse(f"{act}, which the steps read (line {lines[0]})", remedy, name)
        if act.verb is Verb.UPDATE and act.path not in self._written and versions_at(act.path):
            filename, line = act.lines[0]  # which may have read a header
            if set(lines) - {line} or not _is_only_written(filename, line):
                raise _refuse(f"{act} in place, and the steps may read it", remedy, name)
        if lines and act.verb is Verb.REMOVE:
            if self._inputs.get(name, ANY) != ANY and date(name) < outputs.input_date:
                problem = f"{act} or rename it, and it is an input of the steps (line {lines[0]})"
                raise _refuse(problem, "Do that after the loop", name)
            del self._read[act.path]
        if name in self._inputs:
            self._set_digest(name, ANY, outputs)
