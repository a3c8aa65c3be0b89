"""``dpm config``: where the package keeps what a compiler needs."""

import argparse
import shlex
from pathlib import Path

from dpm._base.errors import PACKAGE_FOLDER

_PACKAGE = Path(PACKAGE_FOLDER)
_LIBRARIES = "-ldpm", "-lm", "-ldl", "-l:libz.so.1", "-pthread"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cflags", action="store_true", help="the flags for compiling")
    parser.add_argument("--libs", action="store_true", help="the flags for linking")
    parser.add_argument("--fortran", action="store_true", help="the source of the Fortran module")
    parser.add_argument("--prefix", action="store_true", help="the folder with include and lib")


def show(options: argparse.Namespace) -> int:
    if options.prefix:
        print(_PACKAGE)
        return 0
    has_chosen = options.cflags or options.libs or options.fortran
    words = []
    if options.cflags or not has_chosen:
        words.append(f"-I{_PACKAGE / 'include'}")
    if options.fortran:
        words.append(str(_PACKAGE / "include" / "dpm.f90"))
    if options.libs or not has_chosen:
        words += [f"-L{_PACKAGE / 'lib'}", *_LIBRARIES]
    print(shlex.join(words))
    return 0
