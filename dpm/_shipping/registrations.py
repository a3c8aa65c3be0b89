"""What the top level of the user's code has registered with a library, such as an accessor.

A library's registry is its own secret, so a receiver repeats the act: it imports the module that
has done it, or makes the script's call again.
"""

import ast
import contextlib
import functools
import importlib
import re
import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from dpm._fingerprint import sources
from dpm._shipping import modules, scopes, users_settings

_VERB = re.compile("register|^overload")
# Packages whose import registers something with the first.
_PLUGINS = {
    "matplotlib": "seaborn cmasher cmcrameri cmocean colorcet scienceplots",
    "xarray": "cf_xarray metpy.xarray pint_xarray rioxarray",
}


class _Act(NamedTuple):
    library: str
    steps: tuple[str, ...]
    call: ast.Call | None
    target: str | None  # the function or class that it decorates
    text: str
    line: int


def _list_acts(statement: ast.stmt, names: dict[str, str]) -> Iterator[_Act]:
    if isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'":
        yield from (it for inner in statement.body for it in _list_acts(inner, names))
    is_call = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
    target = getattr(statement, "name", None)
    for node in [statement.value] if is_call else getattr(statement, "decorator_list", ()):  # type: ignore[attr-defined]
        call = node if isinstance(node, ast.Call) else None
        name, *rest = users_settings.read_chain(call.func if call else node)
        if name not in names:
            continue
        library, *steps = names[name].split(".") + rest
        if steps and _VERB.search(str(steps[-1])) and library not in ("atexit", "os", "typing"):
            text = f"{ast.unparse(node)} {target or ''}".rstrip()
            yield _Act(library, tuple(steps), call, target, text, statement.end_lineno or 0)


@functools.lru_cache(maxsize=4096)
def _scan(source: bytes | str, names: tuple[tuple[str, str], ...]) -> list[_Act]:
    file = sources.parse(source)
    return [it for each in file.tree.body for it in _list_acts(each, dict(names))] if file else []


def _is_librarys(act: _Act) -> bool:
    return act.library in sys.modules and scopes.origin_of(sys.modules[act.library]) > scopes.USERS


def _list_scripts() -> list[tuple[str, _Act]]:
    texts = sources.beyond_modules()
    names = tuple(users_settings.list_imported(texts.values()).items())
    return [(file, it) for file, text in texts.items() for it in _scan(text, names)]


def _has_run(file: str, act: _Act) -> bool:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and (frame.f_code.co_filename, frame.f_code.co_name) != (file, "<module>"):
        frame = frame.f_back
    return not frame or frame.f_lineno > act.line


def list_probes() -> list[Any]:
    """Return one for the first act of the script that is yet to come."""
    coming = (it for it in _list_scripts() if not _has_run(*it))
    return [functools.partial(_has_run, *it) for it in coming][:1]


def _evaluate(node: ast.expr) -> Any:
    """It has been evaluated before, so this makes no call of the user's code."""
    variables = vars(sys.modules["__main__"])
    for call in (it for it in ast.walk(node) if isinstance(it, ast.Call)):
        maker = _evaluate(call.func)
        if not isinstance(node, ast.Lambda) and sources.is_users_module(maker.__module__):
            raise LookupError
    return eval(compile(ast.Expression(node), "<registration>", "eval"), variables)


def repeat(library: str, steps: tuple[str, ...], *calls: tuple[Any, dict[str, Any]]) -> None:
    found = importlib.import_module(library)
    for step in steps:
        found = getattr(found, step, None) or importlib.import_module(f"{found.__name__}.{step}")
    for args, kwargs in calls:
        found = found(*args, **kwargs)  # type: ignore[operator]


def list_all() -> Iterator[tuple[str, Any, tuple[Any, ...], str]]:
    """Give each as a setting, with the library that it waits for."""
    wanted = [(it, library) for library, each in _PLUGINS.items() for it in each.split()]
    for name, noted in list(modules.imported.items()):
        if b"register" in (source := noted.version.source) or b"overload" in source:
            acts = _scan(source, tuple(users_settings.list_imported([source]).items()))
            wanted += [(name, it.library) for it in acts if _is_librarys(it)]
    for name, library in wanted:
        if name in sys.modules:
            yield f"what {name} adds to {library}", importlib.import_module, (name,), library
    for file, act in _list_scripts():
        with contextlib.suppress(Exception):  # what it has named is gone
            if _is_librarys(act) and _has_run(file, act):
                calls: list[Any] = []
                if act.call:
                    keywords = {it.arg: _evaluate(it.value) for it in act.call.keywords}
                    calls.append((list(map(_evaluate, act.call.args)), keywords))
                if act.target:
                    calls.append(([vars(sys.modules["__main__"])[act.target]], {}))
                yield act.text, repeat, (act.library, act.steps, *calls), act.library
