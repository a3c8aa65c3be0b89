"""Run the benchmarks, or those named, and print one table."""

import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import mpiexec, optional

HERE = Path(__file__).resolve().parent
# Each script, with the ranks that it is launched on (0: it launches its own) and its arguments.
LAUNCHES = [
    ("pause.py", 4, "launched"),
    ("pause.py", 2, "spawned"),
    ("inspection.py", 2),
    ("inspection.py", 4),
    ("idle.py", 2),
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
    ("cluster.py", 0),
    ("executor.py", 0),
    ("small_tasks.py", 0),
    ("checkpoint.py", 2),
    ("store.py", 0),
    ("recovery.py", 0),
    ("node_hours.py", 0),
]
PREFIXES = [(1e9, "G"), (1e6, "M"), (1e3, "k"), (1, ""), (1e-3, "m"), (1e-6, "µ"), (1e-9, "n")]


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


def program(script: str, folder: str) -> list[str] | None:
    """Return None if it needs PETSc, and that is missing."""
    if script.endswith(".py"):
        return [sys.executable, script]
    flags = subprocess.check_output([sys.executable, "-m", "dpm", "config"], cwd=HERE, text=True)
    if "<petsc" in (HERE / script).read_text():
        if not (petsc4py := optional("petsc4py")):
            return None
        home = shlex.quote(petsc4py.get_config()["PETSC_DIR"])
        flags += f" -I{home}/include -L{home}/lib -Wl,-rpath,{home}/lib -lpetsc"
    mpicc, built = os.environ.get("MPICC", "mpicc"), os.path.join(folder, "benchmark")
    subprocess.run([mpicc, "-O2", HERE / script, *shlex.split(flags), "-o", built], check=True)
    return [built]


def launch(script: str, ranks: int, *args: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        if not (words := program(script, folder)):
            return []
        command = [*mpiexec(ranks) * (ranks > 0), *words, *args]
        output = subprocess.check_output(command, cwd=HERE, text=True, env=os.environ, timeout=600)
    return [line[8:] for line in output.splitlines() if line.startswith("MEASURE ")]


def main() -> None:
    print("| Measure | dpm | Baseline | Its figure | Ratio | Target |\n|---|---|---|---|---|---|")
    for script, ranks, *args in LAUNCHES:
        if sys.argv[1:] and Path(script).stem not in sys.argv[1:]:
            continue
        for line in launch(script, ranks, *args):
            name, ours, baseline_name, baseline, most, unit = json.loads(line)
            ratio = statistics.median(ours) / statistics.median(baseline)
            target = f"{spell_ratio(most)}, {'met' if ratio <= most else 'missed'}" if most else ""
            cells = name, spell(ours, unit), baseline_name, spell(baseline, unit)
            print(f"| {' | '.join([*cells, spell_ratio(ratio), target])} |", flush=True)


if __name__ == "__main__":
    main()
