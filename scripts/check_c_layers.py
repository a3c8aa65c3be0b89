"""Check that each C file uses only its own layer and those below it, and that none form a cycle.

``check_c_layers.py OBJECTS`` expects ``OBJECTS/csrc/core/job.o`` for ``csrc/core/job.c``.
A file uses the headers that it includes, and the files that define the symbols that it needs.
"""

import graphlib
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

CORE, EXTENSION, PROGRAM = Path("csrc/core"), Path("csrc/python"), Path("csrc/program")
LAYERS = ["base", "farm", "platform", "protocols", "data", "spawn", "pool", "world", "recovery"]
LAYERS += ["store", "link"]
Uses = dict[Path, set[Path]]


def height(file: Path) -> int:
    """Files directly in the core's folder are above all layers, and the two bindings are on top."""
    if file.parent in (EXTENSION, PROGRAM):
        return len(LAYERS) + 1
    return len(LAYERS) if file.parent == CORE else LAYERS.index(file.parent.name)


def includes(file: Path) -> set[Path]:
    names = re.findall(r'^#include "(.+)"', file.read_text(), re.MULTILINE)
    found = {folder / name for name in names for folder in (CORE, file.parent)}
    return {path for path in found if path.exists()}


def symbols(objects: Path, source: Path, *which: str) -> list[str]:
    command = ["nm", "--format=just-symbols", *which, str(objects / source.with_suffix(".o"))]
    return subprocess.check_output(command, text=True).split()


def calls(objects: Path, sources: list[Path]) -> Uses:
    homes = {
        name: source
        for source in sources
        if not source.name.startswith("interposed")  # whose names stand for MPI's and libc's
        for name in symbols(objects, source, "--defined-only", "--extern-only")
    }
    return {
        source: {homes[name] for name in symbols(objects, source, "-u") if name in homes}
        for source in sources
    }


def problems(uses: Uses, verb: str) -> Iterator[str]:
    for file, used in sorted(uses.items()):
        for other in sorted(used):
            if height(other) > height(file):
                yield f"{file} {verb} {other}, which is in a higher layer"
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError as error:
        yield "a cycle: " + f" {verb} ".join(map(str, reversed(error.args[1])))


def main() -> None:
    files = [*CORE.rglob("*.[ch]"), *EXTENSION.glob("*.[ch]"), *PROGRAM.glob("*.[ch]")]
    included = {file: includes(file) for file in files}
    called = calls(Path(sys.argv[1]), [file for file in files if file.suffix == ".c"])
    found = [*problems(included, "includes"), *problems(called, "calls")]
    found += [
        f"{file} includes {header}, but the extension may see the core only through bindings.h"
        for file in EXTENSION.glob("*.[ch]")
        for header in included[file]
        if header.parent != EXTENSION and header != CORE / "bindings.h"
    ]
    sys.exit("\n".join(found) or None)


if __name__ == "__main__":
    main()
