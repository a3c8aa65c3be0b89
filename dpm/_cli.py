"""The ``dpm`` command."""

import argparse
import shlex
from pathlib import Path

_PACKAGE = Path(__file__).absolute().parent


def _config(options: argparse.Namespace) -> None:
    both = not (options.cflags or options.libs)
    flags = [f"-I{_PACKAGE / 'include'}"] * (options.cflags or both)
    flags += [f"-L{_PACKAGE / 'lib'}", "-ldpm", "-lm", "-ldl", "-pthread"] * (options.libs or both)
    print(shlex.join(flags))


def main() -> None:
    parser = argparse.ArgumentParser(prog="dpm", description="Dynamic process management for MPI.")
    commands = parser.add_subparsers(required=True, dest="command")
    config = commands.add_parser("config", help="print the flags that mpicc needs for dpm.h")
    config.add_argument("--cflags", action="store_true", help="the flags for compiling")
    config.add_argument("--libs", action="store_true", help="the flags for linking")
    config.set_defaults(act=_config)
    options = parser.parse_args()
    options.act(options)
