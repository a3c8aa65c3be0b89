"""The command that starts one of dpm's modules in a new process."""

import os
import re
import runpy
import subprocess
import sys

from dpm._base import environment, errors

# The interpreter and the loader read these before a new process can be told anything. They will
# show in its command line, so other names that only start alike must not match.
_EARLY_VARIABLE = re.compile(
    "LD_LIBRARY_PATH|LD_PRELOAD|LANG|LANGUAGE"
    "|LC_(ALL|COLLATE|CTYPE|MESSAGES|MONETARY|NUMERIC|TIME)"
    "|PYTHON[A-Z0-9]+"
    "|PYTHON_(COLORS|CPU_COUNT|FROZEN_MODULES|GIL|JIT|LAZY_IMPORTS|TLBC|CONTEXT_AWARE_WARNINGS"
    "|THREAD_INHERIT_CONTEXT|DISABLE_REMOTE_DEBUG|PERF_JIT_SUPPORT)"
)


def list_early_variables() -> dict[str, str]:
    early = {name: os.environ[name] for name in os.environ if _EARLY_VARIABLE.fullmatch(name)}
    return environment.HASH_SEED | early


def python_command(module: str) -> list[str]:
    """Run ``main()`` of one of dpm's modules in an interpreter like this one."""
    early = [f"{name}={value}" for name, value in list_early_variables().items()]
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    # This very dpm, but all else in the usual order, and nothing from the working directory.
    start = (
        "import sys; sys.path[:] = [sys.argv.pop(1), *filter(None, sys.path)]; import dpm; "
        f"sys.path.append(sys.path.pop(0)); from {module} import main; main()"
    )
    home = os.path.dirname(errors.PACKAGE_FOLDER)
    return ["/usr/bin/env", *early, sys.executable, *flags, "-c", start, home]


def run_script() -> None:
    """From such a ``main()``, run ``sys.argv`` as ``python`` would."""
    main, path = sys.modules["__main__"], sys.argv[0]
    del vars(main)["main"], vars(main)["sys"], vars(main)["dpm"]
    if path == "-m":
        sys.path.insert(0, os.getcwd())
        runpy._run_module_as_main(sys.argv.pop(1))  # type: ignore[attr-defined]
        return
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    main.__file__ = os.path.abspath(path)
    with open(path, "rb") as script:
        code = compile(script.read(), main.__file__, "exec", dont_inherit=True)
    exec(code, vars(main))
