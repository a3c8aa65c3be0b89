"""The warning filters belong to the program."""

import re

from support import ROOT


def test_only_a_new_process_has_its_filters_set():
    changes = re.compile(r"catch_warnings|simplefilter|filterwarnings|resetwarnings")
    files = [path.name for path in (ROOT / "dpm").rglob("*.py") if changes.search(path.read_text())]
    assert files == ["interpreter_settings.py"]


def test_a_module_that_the_filters_would_not_let_compile_still_has_its_values_sent(launcher):
    launcher.write('RATE = 1\nPATTERN = "\\d"\n', "settings.py")
    script = """
        import warnings
        import settings
        import dpm

        def rates(world):
            return world.comm.allgather(settings.RATE)

        settings.RATE = 2
        warnings.filterwarnings("error", "invalid escape")
        warnings.filterwarnings("error", ".* is an invalid escape")
        print(dpm.run(rates, size=2))
    """
    env = {"PYTHONPYCACHEPREFIX": str(launcher.folder / "cache"), "PYTHONDONTWRITEBYTECODE": ""}
    assert launcher.python(script, n=1, env=env).stdout == "[2, 2]\n"
