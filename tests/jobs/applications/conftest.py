import json
import subprocess

import pytest
from support import DPM, MPICC, ROOT, wait_for


@pytest.fixture(scope="session")
def restartable(tmp_path_factory):
    program = tmp_path_factory.mktemp("restartable") / "app"
    subprocess.run([MPICC, ROOT / "tests/c/restartable.c", "-o", program], check=True)
    return program


class Application:
    """Runs tests/c/restartable.c under `dpm run`."""

    PROGRESS = "--progress", r"log:step (\d+) of (\d+)"

    def __init__(self, launcher, program):
        self.launcher, self.program, self.folder = launcher, program, launcher.folder

    def command(self, *flags, arguments=(), wrapper=()):
        own = "--name", "app", "--restart-file", "state", "--resume-args", "resume=1"
        return [*DPM, "run", *own, *flags, "--", *wrapper, self.program, *arguments]

    def start(self, *flags, **words):
        self.job = self.launcher.start(self.command(*flags, **words))

    def read(self, name):
        return (self.folder / name).read_text() if (self.folder / name).exists() else ""

    def touch(self, name):
        (self.folder / name).touch()

    def remove(self, name):
        (self.folder / name).unlink()

    def await_steps(self, size, count=8):
        seen = len(self.read("log"))
        wait_for(lambda: self.read("log")[seen:].count(f" on {size}\n") >= count)

    def status(self):
        return json.loads(self.launcher.dpm("status", "app", "--json"))

    def end(self, status):
        return self.launcher.finish(self.job, status).stderr

    def finish(self, may_repeat=False):
        """Check the answer and every frame, and return what dpm has said."""
        self.touch("finish")
        done = self.launcher.finish(self.job)
        assert done.stdout.endswith("right\n"), done.stderr
        parts = [*sorted(self.folder.glob("frames.part*")), self.folder / "frames"]
        frames = [int(line) for part in parts for line in part.read_text().split()]
        assert (sorted(set(frames)) if may_repeat else frames) == [*range(1, max(frames) + 1)]
        assert not list(self.folder.glob("log.part*"))
        assert {it.name for it in self.folder.glob(".dpm.*/*")} == {"lock", "outputs.json"}
        return done.stderr


@pytest.fixture
def app(launcher, restartable):
    return Application(launcher, restartable)
