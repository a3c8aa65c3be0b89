"""The command that starts one of dpm's modules in a new process."""

import os
import subprocess
import sys

from dpm._base import environment, errors

# The interpreter and the loader read these before a new process can be told anything.
_EARLY_VARIABLES = ("PYTHON", "LD_LIBRARY_PATH", "LD_PRELOAD", "LANG", "LC_")


def python_command(module: str) -> list[str]:
    """Run ``main()`` of one of dpm's modules in an interpreter like this one."""
    variables = environment.HASH_SEED | dict(os.environ)
    early = [f"{k}={variables[k]}" for k in variables if k.startswith(_EARLY_VARIABLES)]
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    # This very dpm, but all else in the usual order, and nothing from the working directory.
    start = (
        "import sys; sys.path[:] = [sys.argv.pop(1), *filter(None, sys.path)]; import dpm; "
        f"sys.path.append(sys.path.pop(0)); from {module} import main; main()"
    )
    home = os.path.dirname(errors.PACKAGE_FOLDER)
    return ["/usr/bin/env", *early, sys.executable, *flags, "-c", start, home]
