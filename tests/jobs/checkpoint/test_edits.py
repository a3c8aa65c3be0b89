"""Whether a run is the same in another process, as at a resume or a relaunch."""

import pytest
from support import DPM, without_banner

SCRIPT = """
import collections, dataclasses, enum, os, pathlib, typing
import dpm
import package.physics

class Kind(enum.Enum):
    GAS = 1

class Cell(typing.NamedTuple):
    width: float = 1.0

@dataclasses.dataclass(frozen=True)
class Species:
    name: str
    kind: Kind = Kind.GAS

NAMES = {"H", "He", "Li", "Be"}
TABLE = {name: Species(name) for name in NAMES}
DT = 1

def main(world, species, cell):
    import late
    world.scratch("edit")
    s = world.state(t=0)
    for step in world.steps(10):
        if step == 7 and os.path.exists("edit"):
            name, old, new = pathlib.Path("edit").read_text().split("|")
            os.remove("edit")
            pathlib.Path(name).write_text(pathlib.Path(name).read_text().replace(old, new, 1))
            os.kill(os.getpid(), 9)
        s.t += DT * package.physics.rate() * late.RATE * (TABLE["H"].name in NAMES)
    return s.t

print(dpm.run(main, {*TABLE.values()}, Cell(), OPTIONS))
"""
SAVING = "checkpoint='saved', checkpoint_every=5"


def write(launcher, options=SAVING):
    launcher.write("", "package/__init__.py")
    launcher.write("def rate(): return 1", "package/physics.py")
    launcher.write("RATE = 1", "late.py")
    return launcher.write(SCRIPT.replace("OPTIONS", options))


def test_modules_count_and_the_hash_seed_does_not(launcher):
    script = write(launcher)
    for seed in "12":
        done = launcher.python(script, n=None, env={"PYTHONHASHSEED": seed})
        assert done.stdout == "10\n" and ("resuming" in done.stderr) == (seed == "2")
    launcher.write("def rate(): return 10", "package/physics.py")
    launcher.write("RATE = 10", "late.py")
    said = launcher.python(script, n=None, status=1).stderr
    assert "the code of rate has changed" in said and "the code of late has changed" in said

    launcher.write("script.py|DT = 1|DT = 1  # seconds", "edit")
    command = [*DPM, "run", "--recover", "--resume", "changed", script]
    done = launcher.run(command, n=None)
    assert without_banner(done.stdout) == "505\n"
    assert done.stderr.count("going on although") == 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (f"{SAVING}, resume='changed'", "DT was 1, but is now 100"),
        ("", "the code or the globals of main have changed since the job began"),
    ],
    ids=["saved", "unsaved"],
)
def test_a_relaunch_never_takes_up_an_edit(launcher, options, words):
    launcher.write("script.py|DT = 1|DT = 100", "edit")
    done = launcher.run([*DPM, "run", "--recover", write(launcher, options)], n=None, status=1)
    assert words in done.stderr and not without_banner(done.stdout)
