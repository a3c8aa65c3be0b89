"""What a C program pays for naming its data, and for a grow. compiled.c has the parts.

The program and its baseline are launched in turns, with the same MPI settings.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import mpiexec, report

SOURCE = Path(__file__).with_name("compiled.c")
LAUNCHES = 15
DPM_RUN = [sys.executable, "-m", "dpm", "run", "-n", "1"]
SETTINGS = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "^ofi,uct", "OMPI_MCA_btl_tcp_if_include": "lo"}
SETTINGS["UCX_MEM_MMAP_HOOK_MODE"] = "none"  # or each process would take 0.4 s to load


def build(program: Path, *flags: str) -> Path:
    mpicc = os.environ.get("MPICC", "mpicc")
    subprocess.run([mpicc, "-O2", "-falign-loops=64", SOURCE, *flags, "-o", program], check=True)
    return program


def seconds(program: Path, ranks: int, *arguments: object) -> float:
    command = [*mpiexec(ranks), program, *map(str, arguments)]
    return float(subprocess.check_output(command, env=os.environ | SETTINGS, timeout=100))


def in_turns(*launches: tuple) -> list[list[float]]:
    turns = [[seconds(*launch) for launch in launches] for _ in range(LAUNCHES)]
    return [list(samples) for samples in zip(*turns, strict=True)]


def main(folder: Path) -> None:
    flags = subprocess.check_output([sys.executable, "-m", "dpm", "config"], text=True)
    ported, plain = (
        build(folder / "ported", *shlex.split(flags)),
        build(folder / "plain", "-DPLAIN"),
    )

    ours, theirs = in_turns((ported, 2, "idle"), (plain, 2, "idle"))
    report("a C step with five names kept", ours, "MPI_Allreduce of a flag", theirs, None)

    side = round(24 * (20e-6 / seconds(plain, 2, "stencil", 24)) ** (1 / 3))
    side = round(side * (20e-6 / seconds(plain, 2, "stencil", side)) ** (1 / 3))
    ours, theirs = in_turns((ported, 2, "stencil", side), (plain, 2, "stencil", side))
    report(f"a step of the C stencil, {side}³ points", ours, "its plain form", theirs, 1.01)

    small, large, theirs = in_turns(
        (ported, 2, "grow", 16), (ported, 2, "grow", 200), (plain, 1, "grow")
    )
    report("a warm grow 1 → 2 from C, 32 KiB", small, "blocking spawn and merge", theirs, 1 / 100)
    report("a warm grow 1 → 2 from C, 61 MiB", large, "blocking spawn and merge", theirs, None)

    cold = [*DPM_RUN, "--schedule", "1:2", ported, "cold"]
    ours = [float(subprocess.check_output(cold, timeout=100)) for _ in range(LAUNCHES)]
    report("a cold grow 1 → 2 from C", ours, "blocking spawn and merge", theirs, 1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
