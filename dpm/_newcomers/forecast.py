"""Which imports a newcomer will make before any code of the user's can affect them."""

import contextlib
import dis
import importlib.util
import itertools
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import SourceFileLoader
from typing import Any

from dpm._base.user_files import is_users
from dpm._driver import imports
from dpm._newcomers.warm import Imports
from dpm._shipping import library_settings, modules

_OWN = "dpm._run.assembly", "dpm._shipping.receiver", "threadpoolctl"
# Their imports keep no seed, pid or rank: dpm's dependencies, and the slow libraries with theirs.
KNOWN = {"dpm", "mpi4py", "numpy", "cloudpickle", "cryptography", "_cffi_backend", "psutil"}
KNOWN |= {"threadpoolctl", "tqdm", "xxhash", "scipy", "pandas", "dateutil", "pytz", "six", "tzdata"}
KNOWN |= {"matplotlib", "mpl_toolkits", "PIL", "contourpy", "cycler", "defusedxml", "fontTools"}
KNOWN |= {"kiwisolver", "packaging", "pyparsing", "charset_normalizer", "typing_extensions"}
_UNCHANGED = imports.digest_of(set())


def _spell(statements: Iterable[tuple[str, Any, int]], package: str | None) -> Iterator[str]:
    for module, names, level in statements:
        yield (module := importlib.util.resolve_name("." * level + module, package))
        yield from (f"{module}.{it}" for it in names or ())


def _follow(names: list[str]) -> tuple[set[str], set[str]]:
    """Add the imports that begin each module of the user's. Also return its later packages."""
    found, late = set[str](), set[str]()
    for name in names:
        if name not in found and (users := modules.imported.get(name)):
            with contextlib.suppress(OSError, SyntaxError, ValueError, ImportError):
                # The loader has bytecode, where compiling would repeat the module's warnings.
                code = SourceFileLoader(name, users.file).get_code(name)
                leading = list(imports.list_leading(code))
                every = [it.argval for it in dis.Bytecode(code or "") if it.opname == "IMPORT_NAME"]
                late |= {it.partition(".")[0] for it in every[len(leading) :]}
                names += _spell(leading, users.module.__package__)
        found.add(name)
    return found, late - sys.stdlib_module_names


def list_imports(fn: Any, shipped: set[str]) -> Imports:
    """``shipped`` are the modules that the function's pickles name."""
    leading = itertools.takewhile(
        lambda it: not (it[2] or is_users(it[0])), imports.list_leading(fn)
    )
    found, late = _follow([*shipped, *_spell(leading, None)])
    notes = (line.split() for line in imports.read_lines(imports.notes) if fn)
    importers = {name: importer for importer, name, digest in notes if digest == _UNCHANGED}
    importers |= dict.fromkeys(found, "sys")
    own, libraries, precise = list(_OWN), [], None
    for name in sys.modules.copy():  # in the order in which their imports have ended
        package = name.partition(".")[0]
        if name in importers and package == "dpm":
            own.append(name)
        # What follows a library with a precision may depend on that, which is set in between.
        elif name in importers and not is_users(name) and precise in (None, package):
            libraries.append((importers[name], name))
        precise = precise or (name if name in library_settings.OF_PRECISION else None)
    return Imports(own, libraries, late, KNOWN)
