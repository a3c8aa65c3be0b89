"""Run the benchmarks, or those named, and print one table.

With --against, the same scripts also run on an earlier commit's build, in turns with this one.
"""

import argparse
import contextlib
import json
import os
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import earlier
from harness import mpiexec, optional

HERE = Path(__file__).resolve().parent
# Each script, with the ranks that it is launched on (0: it launches its own) and its arguments.
LAUNCHES = [
    ("pause.py", 4, "launched"),
    ("pause.py", 2, "spawned"),
    ("pause.py", 1, "cold"),
    ("inspection.py", 2),
    ("inspection.py", 4),
    ("grown.py", 0),
    ("idle.py", 2),
    ("arguments.py", 2),
    ("nested.py", 2),
    ("solver.py", 2),
    ("move.py", 4),
    ("arrays.py", 4),
    ("memory.py", 4),
    ("resplit.py", 4),
    ("halo.py", 2),
    ("halo.py", 8),
    ("balance.py", 4),
    ("relaunch.py", 0),
    ("compiled.py", 0),
    ("handover.py", 0),
    ("lammps.py", 0),
    ("migrate.py", 2),
    ("items.py", 4),
    ("mesh.py", 4),
    ("torch_grow.py", 0),
    ("traffic.py", 0),
    ("exchange.py", 2),
    ("exchange.py", 4),
    ("exchange.py", 8),
    ("exchange.c", 2),
    *[("two_sided.c", ranks) for ranks in (2, 4, 8, 16)],
    ("instructions.py", 0),
    ("rollup.py", 2),
    ("rollup.py", 8),
    ("counts.c", 8),
    ("counts.c", 32),
    ("clock.py", 2),
    ("shell.py", 0),
    ("cluster.py", 0),
    ("commands.py", 0),
    ("executor.py", 0),
    ("small_tasks.py", 0),
    ("checkpoint.py", 2),
    ("store.py", 0),
    ("recovery.py", 0),
    ("node_hours.py", 0),
]
PREFIXES = [(1e9, "G"), (1e6, "M"), (1e3, "k"), (1, ""), (1e-3, "m"), (1e-6, "µ"), (1e-9, "n")]
TIME_LIMIT_SECONDS = 600
SLOWER = 1.1  # the ratio from which a measure has slowed, if its quartiles are apart too


class Row(NamedTuple):
    """As ``harness.report`` gives it."""

    name: str
    ours: list[float]
    baseline_name: str
    baseline: list[float]
    most: float | None
    unit: str


def spell(samples: list[float], unit: str) -> str:
    """The median, and half the range between the quartiles as a share of it."""
    median = statistics.median(samples)
    scale, prefix = next((p for p in PREFIXES if median >= p[0]), (1, "")) if unit else (1, "")
    text = f"{float(f'{median / scale:.3g}'):,.12g} {prefix}{unit}".strip()
    if len(samples) > 1 and median:
        low, _, high = statistics.quantiles(samples, method="inclusive")
        text += f" ±{(high - low) / 2 / median:.0%}"
    return text


def spell_ratio(ratio: float) -> str:
    return f"1/{float(f'{1 / ratio:.3g}'):g}" if 0 < ratio < 0.5 else f"{ratio:.2f}"


def program(python: Path, script: str, folder: str) -> list[str] | None:
    """Return None if it needs PETSc, and that is missing."""
    if script.endswith(".py"):
        return [str(python), script]
    flags = subprocess.check_output([python, "-m", "dpm", "config"], cwd=HERE, text=True)
    if "<petsc" in (HERE / script).read_text():
        if not (petsc4py := optional("petsc4py")):
            return None
        home = shlex.quote(petsc4py.get_config()["PETSC_DIR"])
        flags += f" -I{home}/include -L{home}/lib -Wl,-rpath,{home}/lib -lpetsc"
    mpicc, built = os.environ.get("MPICC", "mpicc"), os.path.join(folder, "benchmark")
    subprocess.run([mpicc, "-O2", HERE / script, *shlex.split(flags), "-o", built], check=True)
    return [built]


def launch(
    python: Path, script: str, ranks: int, *args: str, seconds: float = TIME_LIMIT_SECONDS
) -> tuple[list[Row], str | None]:
    """Return what it has measured, and how it has failed if it has."""
    environment = os.environ | {"PATH": f"{python.parent}:{os.environ['PATH']}"}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        try:
            if not (words := program(python, script, folder)):
                return [], None
        except subprocess.CalledProcessError:
            return [], "does not compile"
        command = [*mpiexec(ranks) * (ranks > 0), *words, *args]
        process = subprocess.Popen(
            command,
            cwd=HERE,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            preexec_fn=os.setpgrp,
        )
        try:
            failure = f"exits with {process.returncode}" if process.wait(seconds) else None
        except subprocess.TimeoutExpired:
            failure = f"takes over {seconds:.0f} s"
        finally:
            for number in signal.SIGTERM, signal.SIGKILL:
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, number)
                    process.wait(10)
        output.seek(0)
        return [Row(*json.loads(it[8:])) for it in output if it.startswith("MEASURE ")], failure


def pool(rows: list[Row], more: list[Row]) -> list[Row]:
    """Add the samples of a second launch."""
    later = {(it.name, it.baseline_name): it for it in more}
    pairs = [(it, later.get((it.name, it.baseline_name))) for it in rows]
    return [
        a._replace(ours=a.ours + b.ours, baseline=a.baseline + b.baseline) if b else a
        for a, b in pairs
    ]


def list_cells(row: Row) -> list[str]:
    ratio, most = statistics.median(row.ours) / statistics.median(row.baseline), row.most
    target = f"{spell_ratio(most)}, {'met' if ratio <= most else 'missed'}" if most else ""
    cells = row.name, spell(row.ours, row.unit), row.baseline_name, spell(row.baseline, row.unit)
    return [*cells, spell_ratio(ratio), target]


def compare(row: Row, old: list[Row], failure: str | None) -> list[str]:
    """Return the cells for the earlier commit."""
    alike = [it for it in old if it.name == row.name]
    alike.sort(key=lambda it: it.baseline_name != row.baseline_name)  # which may vary by the run
    if not (then := alike[0].ours if alike else None):
        return [f"cannot run: {failure}" if failure else "not measured", ""]
    if statistics.median(then) <= 0:
        return [spell(then, row.unit), ""]
    ratio = statistics.median(row.ours) / statistics.median(then)
    is_apart = sorted(row.ours)[len(row.ours) // 4] > sorted(then)[-1 - len(then) // 4]
    mark = ", **slower**" if ratio > SLOWER and is_apart else ""
    return [spell(then, row.unit), spell_ratio(ratio) + mark]


def measure(old_python: Path | None, script: str, ranks: int, *args: str) -> list[list[str]]:
    """The order is new, old, old, new, so that a drift of the machine hits both alike."""

    def launch_new() -> list[Row]:
        rows, failure = launch(Path(sys.executable), script, ranks, *args)
        if failure:
            sys.exit(f"{script} {failure}")
        return rows

    started = time.monotonic()
    rows = launch_new()
    if not (old_python and rows):
        return list(map(list_cells, rows))
    seconds = 30 + 10 * (time.monotonic() - started)  # an old build may hang
    old, failure = launch(old_python, script, ranks, *args, seconds=seconds)
    if not failure:
        old = pool(old, launch(old_python, script, ranks, *args, seconds=seconds)[0])
        rows = pool(rows, launch_new())
    return [[*list_cells(row), *compare(row, old, failure)] for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="as in: pause move")
    parser.add_argument("--against", metavar="COMMIT")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it ends its launch
    if unknown := set(options.names) - {Path(it[0]).stem for it in LAUNCHES}:
        parser.error(f"there is no benchmark {min(unknown)!r}")
    old_python = earlier.build(options.against) if options.against else None
    columns = ["Measure", "dpm", "Baseline", "Its figure", "Ratio", "Target"]
    columns += [f"At {options.against}", "Now over then"] if old_python else []
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)
    for script, ranks, *args in LAUNCHES:
        if not options.names or Path(script).stem in options.names:
            for cells in measure(old_python, script, ranks, *args):
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
