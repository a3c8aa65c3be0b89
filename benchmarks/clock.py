"""The clock's true error between two time namespaces, against the bound that it claims."""

import os
import subprocess
import sys

OFFSET = 1000


def measure() -> None:
    import dpm
    from harness import report

    clock, errors, bounds = dpm.Clock(), [], []
    for _ in range(50):
        clock.sync()
        other = clock.offsets()[1]
        errors.append(abs(other.offset + OFFSET))
        bounds.append(other.error_bound)
    report("clock, worst true error of 50", [max(errors)], "1 µs", [1e-6], 1)
    report("clock, true error", errors, "its `error_bound`", bounds, 1)


if "inside" in sys.argv:
    measure()
elif subprocess.run(["unshare", "--time", "--fork", "true"]).returncode == 0:
    seconds = OFFSET * int(os.environ["OMPI_COMM_WORLD_RANK"])
    enter = ["unshare", "--time", f"--monotonic={seconds}", "--fork"]
    os.execvp("unshare", [*enter, sys.executable, __file__, "inside"])
