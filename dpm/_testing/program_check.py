"""``dpm check`` for a compiled program. Each trial runs in a copy of the working directory."""

import fnmatch
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dpm._base import entry_points
from dpm._base.errors import STOPPED_STATUS, Error
from dpm._base.run_options import RunOptions
from dpm._supervisor.script import Plan, supervise
from dpm._supervisor.sizing import Target
from dpm._testing import traces
from dpm._testing.comparison import Tolerance
from dpm._testing.file_contents import Written, find_file_difference, is_same_line
from dpm._testing.traces import Trace

_MOST_BYTES, _MOST_FILES = 1 << 30, 20_000  # of the working directory
_FORGOTTEN = (
    "A variable that the steps change is probably not kept, such as a sum, a counter, a "
    "generator's state or a second array. Name it with dpm_keep or dpm_keep_array"
)
_SIZE_MATTERS = (
    "Resuming at the same size changed nothing, so the result depends on the number of ranks, as "
    "it does with a seed or a numbering by rank, with rows that must be on a certain rank, or with "
    "a wrong box. If rounding has only grown, give a larger --rtol or fewer steps"
)
_OUTPUT = (
    "All kept data was the same. If that is a timing, give --ignore with a word of it. Otherwise a "
    "variable behind that output is probably not kept"
)


class Outcome(NamedTuple):
    trace: Trace
    lines: list[str]  # of standard output
    files: Written


def main() -> None:
    """Be the `dpm run` of one launch of a trial."""
    command, size, fields = json.loads(sys.argv[1])
    options = RunOptions(script_name="check", **fields)
    sys.exit(supervise(Plan(command, Target(size, {}), options, is_compiled=True)))


def _list_files(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Links are followed, so that a copy has files of its own in their place."""
    for parent, _, names in os.walk(folder, followlinks=True):
        paths = (Path(parent, name) for name in names)
        yield from ((path, path.stat()) for path in paths if path.is_file())


def _require_small(folder: Path) -> None:
    total = 0
    for count, (_, details) in enumerate(_list_files(folder)):
        if (total := total + details.st_size) > _MOST_BYTES or count > _MOST_FILES:
            raise Error(
                f"each trial runs in a copy of {folder}, which has over 1 GiB or {_MOST_FILES:,} "
                "files. Run the check in a folder with only the input of a small case"
            )


class ProgramCheck:
    def __init__(
        self, command: list[str], size: int, rtol: float, ignored: Sequence[str], home: Path
    ) -> None:
        """``home`` is an empty folder."""
        self._command, self._size, self._rtol, self._home = command, size, rtol, home
        self._ignored, self._origin = list(ignored), Path.cwd()
        _require_small(self._origin)
        self._work = home / "alone" / "work"
        self._unsteady: set[str] = set()  # the names of data that is left out

    def _launch(self, way: str, stop_step: int = 0, **fields: Any) -> list[str]:
        fields["trial"] = {"trace": str(self._home / "trace"), "stop_step": stop_step}
        done = subprocess.run(
            [
                *entry_points.python_command(__name__),
                json.dumps([self._command, self._size, fields]),
            ],
            cwd=self._work,
            env=os.environ | {"DPM_DIR": str(self._home / "names")},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
        if done.returncode not in (0, STOPPED_STATUS if stop_step else 0):
            raise Error(
                f"{way}, the program ended with status {done.returncode}:\n{done.stderr.strip()}"
            )
        return done.stdout.splitlines()

    def _try(self, way: str, *launches: dict[str, Any]) -> Outcome:
        print(f"running it {way}", flush=True)
        shutil.rmtree(self._work.parent, ignore_errors=True)
        shutil.copytree(self._origin, self._work, ignore=self._list_left_out)
        before = {path: it.st_mtime_ns for path, it in _list_files(self._work)}
        (trace := self._home / "trace").unlink(missing_ok=True)
        lines = [line for launch in launches for line in self._launch(way, **launch)]
        files: Written = {
            str(path.relative_to(self._work)): path.read_bytes()
            for path, details in _list_files(self._work)
            if details.st_mtime_ns != before.get(path)
        }
        return Outcome(traces.read(trace), lines, files)

    def _list_left_out(self, folder: str, names: list[str]) -> list[str]:
        paths = (Path(folder, name) for name in names)
        return [it.name for it in paths if it == self._home or not (it.is_file() or it.is_dir())]

    def _is_ignored(self, text: str) -> bool:
        return any(it in text or fnmatch.fnmatch(text, it) for it in self._ignored)

    def _compare_data(self, a: Outcome, b: Outcome, rtol: float | None) -> tuple[int, str] | None:
        names = {*self._unsteady, *self._ignored}
        own, theirs = traces.without(a.trace, names), traces.without(b.trace, names)
        return traces.find_first_difference(own, theirs, rtol)

    def _find_other_output(self, fixed: Outcome, changed: Outcome, is_exact: bool) -> str | None:
        """A set-up prints again, so a change may add lines. It must not lose or alter any."""
        tolerance, rest = Tolerance(self._rtol, 0), iter(changed.lines)
        for line in fixed.lines:
            if not (
                self._is_ignored(line) or any(is_same_line(line, it, tolerance) for it in rest)
            ):
                return f"it prints {line!r:.200} at a fixed size, but not"
        # The rounding in a file of an unknown format cannot be told from an error.
        paths = [
            it for it, content in fixed.files.items() if is_exact or b"\0" not in (content or b"")
        ]
        own, theirs = (
            {
                path: it.files[path]
                for path in paths
                if path in it.files and not self._is_ignored(path)
            }
            for it in (fixed, changed)
        )
        difference = find_file_difference(own, theirs, tolerance)
        return difference and difference.text

    def _without_noise(self, fixed: Outcome) -> Outcome:
        """Leave out the output that differs between two runs anyway, such as timings."""
        again = self._try("at a fixed size again, to see what differs anyway", {})
        for key, sums in fixed.trace.items():
            is_unsteady = sums.is_opaque and not sums.is_same(again.trace.get(key, sums))
            if is_unsteady and key[1] not in self._unsteady:
                print(
                    f'leaving out "{key[1]}", which differs anyway, as the padding of a struct does'
                )
                self._unsteady.add(key[1])
        if found := self._compare_data(fixed, again, None):
            raise Error(
                f'two runs at a fixed size differ in "{found[1]}" before step {found[0]}, so there '
                "is nothing to compare with. Give the program a fixed seed, and one thread"
            )
        lines = set(again.lines)
        files = {path: it for path, it in fixed.files.items() if again.files.get(path) == it}
        return Outcome(fixed.trace, [line for line in fixed.lines if line in lines], files)

    def _judge(self, fixed: Outcome, changed: Outcome, way: str, rtol: float | None) -> str | None:
        if found := self._compare_data(fixed, changed, rtol):
            cause = _FORGOTTEN if rtol is None else _SIZE_MATTERS
            return (
                f'"{found[1]}" is the first data to differ, before step {found[0]}, {way}. {cause}'
            )
        is_exact = not self._compare_data(fixed, changed, None)
        text = self._find_other_output(fixed, changed, is_exact)
        return text and f"{text} {way}. {_OUTPUT}"

    def run(self, other_sizes: Sequence[int]) -> None:
        """Raise an Error that names the first difference."""
        fixed = self._try(f"at a fixed size of {self._size}", {})
        if (last := traces.last_step(fixed.trace)) < 2 + len(other_sizes):
            raise Error(f"the check needs kept data, and {2 + len(other_sizes)} steps or more")
        middle = min(last // 2 | 1, last - len(other_sizes))
        stops = sorted({min(2, middle), middle})  # an even step and an odd one
        saving = {"checkpoint": str(self._home / "saved")}
        steps = [min(2, middle - 1), *range(middle, middle + len(other_sizes))]
        schedule = list(zip(steps, [*other_sizes, self._size], strict=True))
        ways: list[tuple[str, float | None, list[dict[str, Any]]]] = [
            (
                f"when stopped and resumed at steps {' and '.join(map(str, stops))}",
                None,
                [saving | {"stop_step": step} for step in (*stops, 0)],
            ),
            (
                f"with --schedule {','.join(f'{step}:{size}' for step, size in schedule)}",
                self._rtol,
                [{"schedule": schedule}],
            ),
        ]
        is_quiet = False
        for way, rtol, launches in ways:
            changed = self._try(way, *launches)
            if self._judge(fixed, changed, way, rtol) and not is_quiet:
                fixed, is_quiet = self._without_noise(fixed), True
            if verdict := self._judge(fixed, changed, way, rtol):
                raise Error(verdict)
        names = ", ".join(
            dict.fromkeys(f'"{name}"' for _, name in fixed.trace if name not in self._unsteady)
        )
        print(f"passed: {names} and the output are the same through {last} steps")
