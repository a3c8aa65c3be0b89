"""Pickling between the caller's ``__main__`` and the members' namespace."""

import functools
import io
import linecache
import pickle
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

from dpm._base import payloads
from dpm._base.errors import UsageError, refusal
from dpm._base.warning import warn
from dpm._cluster.messages import Update
from dpm._fingerprint import sources
from dpm._run import scan, script_state, user_modules
from dpm._run.arguments import Arguments
from dpm._run.initializer import call_early, globals_of


class _Packer(script_state.Packer):
    """Notes the caller's own classes, and the source of code that is in no file."""

    def __init__(self, file: io.BytesIO, imports: set[str]) -> None:
        super().__init__(file, imports)
        self.classes: dict[str, type] = {}
        self.sources: dict[str, list[str]] = {}

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and _is_in_main(obj):
            self.classes[obj.__name__] = obj
        elif isinstance(obj, CodeType):
            self.sources |= source_in_memory(obj)
        return super().reducer_override(obj)


def _is_in_main(obj: type) -> bool:
    main = sys.modules["__main__"]
    return obj.__module__ == "__main__" and getattr(main, obj.__name__, None) is obj


class Updater:
    """Tells a cluster's members what the caller has set in the modules that they use."""

    def __init__(self, initializer: Callable[[], object] | None) -> None:
        self.imports: set[str] = set()
        self._initializer = (
            pack("the initializer", self.imports, initializer) if initializer else b""
        )
        self._warned: set[str] = set()
        self._latest: tuple[dict[Any, int] | None, bytes] = None if initializer else {}, b""

    def pack(self) -> bytes:
        """Return a pickled Update, which is the same object while nothing has changed."""
        state = script_state.ScriptState(self.imports)
        for text in state.problems + state.edits:  # the latter each time: the answer is stale
            if text not in self._warned:
                warn(text)
        self._warned = set(state.problems)
        latest = self._latest
        if state.sums != latest[0]:
            update = Update(state.pack(), self._initializer, state.versions)
            latest = self._latest = state.sums, pickle.dumps(update, pickle.HIGHEST_PROTOCOL)
        return latest[1]


def pack(what: str, imports: set[str], value: Any, arguments: Arguments | None = None) -> bytes:
    """Pickle a value, or a function with its arguments, and the code that members cannot import.

    The names of the modules that they lead to are added to ``imports``.
    """
    labelled = arguments.labelled() if arguments else {}
    if "mpi4py.MPI" in sys.modules:
        scan.scan(value, labelled)
    file = io.BytesIO()
    packer = _Packer(file, imports)
    try:
        with payloads.by_value_unless_importable(value, *labelled.values()):
            # Other parcels are opened again for newcomers, and would bring outdated values back.
            links = script_state.Links(packer) if arguments else None
            packer.dump(
                ((value, arguments), packer.classes, packer.sources, links)
            )  # filled by then
    except Exception as error:
        cause = scan.name_unpicklable(value, labelled) if callable(value) else ""
        raise TypeError(f"{what} cannot be pickled for the members: {error}{cause}") from error
    return file.getvalue()


def _refuse_call(problem: str, /, *args: Any, **kwargs: Any) -> None:
    raise TypeError(problem)


def pack_definitions(code: CodeType, imports: set[str]) -> dict[str, bytes]:
    """Pickle the functions and classes of the caller's ``__main__`` that the code names."""
    main, parcels = vars(sys.modules["__main__"]), {}
    imports.update(user_modules.imported_by(code))
    for name in {name for name, _ in sources.names_in(code).loads}:
        value = main.get(name)
        # An instance has no __qualname__.
        if hasattr(value, "__qualname__") and getattr(value, "__module__", None) == "__main__":
            try:
                parcels[name] = pack(name, imports, value)
            except (TypeError, UsageError) as error:  # the members may have their own of that name
                parcels[name] = pack(name, imports, functools.partial(_refuse_call, str(error)))
    return parcels


def source_in_memory(code: CodeType) -> dict[str, list[str]]:
    """Return the lines under the file's name if, like a notebook's cell, they are in no file."""
    known: tuple[Any, ...] = linecache.cache.get(code.co_filename, ())
    return {code.co_filename: known[2]} if len(known) == 4 and known[1] is None else {}


def remember_source(filename: str, lines: list[str]) -> None:
    linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)


class Receiver:
    """A member's side: puts the caller's definitions into the namespace."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self._variables = variables
        self._callers: dict[str, Any] = {}
        self._initialised: tuple[str, dict[str, Any]] = "", {}  # a module, and its new globals

    def initialise(self, parcel: bytes) -> None:
        initializer, _ = self.unpack(parcel)
        self._initialised = globals_of(initializer).get("__name__", ""), call_early(initializer)
        if self._initialised[0] == "__main__":
            self._variables |= self._initialised[1]

    def define(self, definitions: dict[str, Any]) -> None:
        """What the members have defined themselves wins."""
        for name, value in definitions.items():
            if name not in self._variables or self._variables[name] is self._callers.get(name):
                self._variables[name] = self._callers[name] = value

    def unpack(self, parcel: bytes) -> tuple[Any, ...]:
        values, classes, sources, _ = pickle.loads(parcel)
        self.define(classes)
        for filename, lines in sources.items():
            remember_source(filename, lines)
        module, initialised = self._initialised
        # Each parcel brings the caller's globals, which no initializer has touched.
        if initialised and (variables := globals_of(values[0])).get("__name__") == module:
            variables.update(initialised)
        return tuple(values)

    def pack(self, what: str, value: Any) -> bytes:
        """Pickle a value for the caller."""
        file = io.BytesIO()
        try:
            _Returner(file, self._callers).dump(value)
        except Exception as error:
            raise refusal(TypeError(f"{what} cannot be pickled for the caller: {error}")) from None
        return file.getvalue()


class _Returner(payloads.ByValue):
    def __init__(self, file: io.BytesIO, callers: dict[str, Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._callers = callers

    def reducer_override(self, obj: Any) -> Any:
        # By value, the copy's methods would replace those of the caller's own class.
        if isinstance(obj, type) and _is_in_main(obj) and self._callers.get(obj.__name__) is obj:
            return NotImplemented
        return super().reducer_override(obj)
