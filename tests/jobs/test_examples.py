import math
import re

import pytest
from support import ROOT

EXAMPLES = ROOT / "examples"
NAMES = ["member-0", "alder", "birch", "cedar", "elm", "fir", "hazel", "larch"]
ROLL_CALLS = [NAMES[:size] for size in range(2, 9)] + [NAMES[:1] + NAMES[i:] for i in (2, 3, 4)]
ROLL_CALL_LINES = [f"{len(names)} members: {' '.join(names)}" for names in ROLL_CALLS]


@pytest.mark.parametrize("n", [None, 2])
def test_heat(launcher, n):
    done = launcher.python(EXAMPLES / "heat.py", "--steps=400", "--picture=heat.png", n=n)
    assert "equals a fixed-size run's, bit for bit" in done.stdout
    resizes = re.findall(r"step (\d+): (\d) -> (\d) members, paused [\d.]+ ms, moved", done.stderr)
    assert resizes == [("100", "2", "4"), ("200", "4", "1"), ("300", "1", "3")]
    assert "400/400" in done.stderr
    assert (launcher.folder / "heat.png").read_bytes().startswith(b"\x89PNG")


def test_conjugate_gradient(launcher):
    done = launcher.python(EXAMPLES / "conjugate_gradient.py")
    iterations, residual = re.search(r"in (\d+) iterations.* is (\S+)", done.stdout).groups()
    assert 120 < int(iterations) < 400
    assert float(residual) < 1e-8
    assert done.stderr == ""


def test_particles(launcher):
    done = launcher.python(EXAMPLES / "particles.py")
    assert re.fullmatch(
        r"10000 particles made \d{5} laps; same at a fixed size: True\n", done.stdout
    )


def test_master_worker_in_python(launcher):
    done = launcher.python(EXAMPLES / "master_worker.py", n=None)
    assert (done.stdout.splitlines(), done.stderr) == (ROLL_CALL_LINES, "")


def test_master_worker_in_c(run_c):
    done = run_c("examples/master_worker.c", n=1)
    assert (done.stdout.splitlines(), done.stderr) == (ROLL_CALL_LINES, "")


@pytest.mark.parametrize("n", [1, 4])
def test_diffusion_in_c(run_c, n):
    head, value = run_c("examples/diffusion.c", n=n).stdout.split(": u[990] = ")
    assert head == "2 members after 2 changes"
    assert float(value) == pytest.approx(1000 * math.comb(600, 290) / 4**300, rel=1e-12)
