import functools

import compilers
import pytest
from support import DPM, ROOT


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")

    @functools.cache
    def once(source, *flags, name=None):
        return compilers.build(folder, ROOT / source, *flags, name=name)

    return once


class Sheet:
    """Runs tests/c/sheet.c under `dpm run`."""

    def __init__(self, launcher, program):
        self.launcher, self.program = launcher, program

    def start(self, flags, *arguments, do="", **env):
        words = [*DPM, "run", *flags.split(), self.program, *arguments]
        return self.launcher.start(words, env={"DO": do, **env})

    def run(self, flags, *arguments, status=0, **options):
        return self.launcher.finish(self.start(flags, *arguments, **options), status)


@pytest.fixture
def sheet(launcher, build):
    return Sheet(launcher, build("tests/c/sheet.c"))
