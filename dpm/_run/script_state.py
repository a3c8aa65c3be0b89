"""Pickling what the script has set outside its function, so that unpickling sets it again."""

import contextlib
import importlib
import io
import pickle
import sys
import zlib
from collections.abc import Callable, Container
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from dpm._base import payloads, user_files
from dpm._base.stderr import say
from dpm._base.warning import warn
from dpm._run import interpreter_settings, module_changes, module_reloads, scan, user_modules
from dpm._run.initializer import call_early, globals_of
from dpm._run.module_changes import Change

_MOST_WARNINGS = 10
_taken: dict[Any, int] = {}  # on the receiver, the checksum of each value that it has been given


class _Call:
    """Unpickling it makes the call."""

    def __init__(self, fn: Callable[..., Any], *args: Any) -> None:
        self._reduced = fn, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _import(name: str) -> None:
    with contextlib.suppress(Exception):  # if the function needs it, its own import says why
        importlib.import_module(name)


class _Failure(NamedTuple):
    error: Exception


def _load(pickled: bytes, buffers: list[Any]) -> Any:
    try:
        return pickle.loads(pickled, buffers=buffers)
    except Exception as error:
        return _Failure(error)


def _change(module_name: str, path: module_changes.Path, action: str, value: Any) -> None:
    if module_name in sys.modules:
        module_changes.apply(sys.modules[module_name], Change(path, action, value))


def _take(key: Any, checksum: int, what: str, fn: Callable[..., Any], *args: Any) -> None:
    """Set a value only if it is new, so that a cluster's cell can change it on the members."""
    if _taken.get(key) != checksum:
        _taken[key] = checksum
        try:
            if failures := [arg.error for arg in args if type(arg) is _Failure]:
                raise failures[0]
            fn(*args)
        except Exception as error:
            say(f"{what} could not be set in a new process: {error!r}")


def _reload(name: str, version: module_reloads.Version) -> None:
    if module_reloads.bring_up_to(name, version):  # which undoes what was set there
        _keep_only({key for key in _taken if key[0] != name})


def _last(*values: Any) -> Any:
    return values[-1]


def _keep_only(keys: set[Any]) -> None:
    for key in _taken.keys() - keys:
        del _taken[key]


class Packer(payloads.ByValue):
    """Adds to ``imports`` the parts of the name of each module that the receiver may import."""

    def __init__(
        self, file: Any, imports: set[str], by_value: Container[int] = (), take_buffer: Any = None
    ) -> None:
        super().__init__(file, 5, take_buffer)
        self.imports, self._by_value = imports, by_value  # the latter are ids of functions
        self.homes: set[str] = set()  # the modules of the functions and classes
        self.has_mpi_object = False

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):
            self.imports.update(user_modules.imported_by(obj))
        elif isinstance(obj, ModuleType):
            self.imports.update(obj.__name__.split("."))
        elif isinstance(obj, (type, FunctionType, payloads.CACHED)):
            self.homes.add(str(obj.__module__))
            self.imports.update(str(obj.__module__).split("."))
        else:
            self.has_mpi_object |= scan.is_bound_to_this_job(obj)
        if id(obj) in self._by_value:
            is_plain = isinstance(obj, FunctionType)
            return self._dynamic_function_reduce(obj) if is_plain else payloads.reduce_cached(obj)
        return super().reducer_override(obj)


class Links:
    """Pickled last, it keeps a copy one object with the module's, as after ``from m import X``."""

    def __init__(self, packer: Packer) -> None:
        self._packer = packer

    def __reduce__(self) -> tuple[Any, ...]:
        modules = user_modules.reached(self._packer.imports)
        places = [(n, *place) for n, (_, w) in modules.items() for place in w.baseline.places()]
        copied = self._packer.memo.copy() if places else {}
        return list, (
            [_Call(_change, n, path, "set", v) for n, path, v in places if id(v) in copied],
        )


def _is_replacement(module_name: str, change: Change) -> bool:
    if not isinstance(change.value, (FunctionType, payloads.CACHED)):
        return False
    name = f"{change.value.__module__}.{getattr(change.value, '__qualname__', '')}"
    return name == module_changes.spell(module_name, change.path)


class ScriptState:
    """The changes to the modules that ``imports`` lead to, and the interpreter's settings."""

    def __init__(self, imports: set[str], has_initializer: bool = False) -> None:
        self._imports = imports
        # By name, a function that has replaced a module's own would arrive as the module's own.
        self._replacements: set[int] = set()
        self._changes: list[tuple[float, _Call]] = []  # each with its place among the imports
        self._sealed: dict[int, tuple[Any, _Call]] = {}  # by id, so that aliases stay one object
        self.sums: dict[Any, int] = {}
        self.problems: list[str] = []
        self.edits: list[str] = []  # a warning for each module that is older than its file
        self._needs_imports = False
        self._settings = self._pack_settings()
        modules: dict[str, Any] = {}
        sums: dict[int, int | None] = {}
        # A changed value may lead to further modules.
        while more := {n: m for n, m in user_modules.reached(imports).items() if n not in modules}:
            modules |= more
            for name, (_, watched) in more.items():
                try:
                    for found in watched.changes(sums):
                        if found.maker in modules:  # that import makes each process's own
                            self._needs_imports = True
                        elif not (has_initializer and found.maker == user_modules.INITIALIZER):
                            self._add_change(name, found)
                except Exception as error:  # comparing calls the user's code, as in __hash__
                    self._complain(f"whatever was set in {name}", repr(error))
        # A module that read another's value as it was imported must read the same one again.
        # One that adds a handler must have done so before the handlers are compared.
        if self._changes or self._needs_imports:
            self.sums |= dict.fromkeys(modules, 0)
            self._changes += [(i + 0.5, _Call(_import, name)) for name, (i, _) in modules.items()]
        self._changes.sort(key=lambda pair: pair[0])
        self.versions: dict[str, module_reloads.Version] = {}
        for name, (_, watched) in sorted(modules.items(), key=lambda item: item[1][0]):
            self._note_version(name, watched)
        del self.problems[_MOST_WARNINGS:]

    def _note_version(self, name: str, watched: user_modules.Watched) -> None:
        self.versions[name], is_edited = watched.version()
        self.sums[name, None] = self.versions[name].number
        if is_edited:
            self.edits.append(
                f"{user_files.file_of(watched.module)} has been edited since it was imported, so "
                "all processes run its old code. "
                f"importlib.reload({name}) gives the new code to a cluster or an executor"
            )

    def _pack_call(self, key: Any, what: str, fn: Callable[..., Any], *args: Any) -> _Call:
        """Return a call that sets the value ``args[-1]``, or raise if that cannot be pickled."""
        file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
        packer = Packer(file, self._imports, self._replacements, buffers.append)
        packer.dump(args[-1])
        pickled = file.getvalue()
        packer.dump(args[:-1])
        if packer.has_mpi_object and fn is _change:
            raise pickle.PicklingError("it holds an MPI object")
        for home in packer.homes - cloudpickle.list_registry_pickle_by_value():
            if user_files.is_users(home) and not payloads.is_importable(home):
                raise pickle.PicklingError(f"they cannot import {home}")
        checksum = zlib.crc32(file.getbuffer())
        for buffer in buffers:
            checksum = zlib.crc32(buffer.raw(), checksum)
        self.sums[key] = checksum
        # A value has a pickle of its own, so that its failure to load spoils no spawn. But the
        # script's code must share its globals with the function, and an array must travel once.
        value = args[-1]
        if "__main__" not in packer.homes and type(value) is not np.ndarray and fn is _change:
            value = self._sealed.setdefault(id(value), (value, _Call(_load, pickled, buffers)))[1]
        return _Call(_take, key, checksum, what, fn, *args[:-1], value)

    def _complain(self, what: str, reason: str) -> None:
        self.problems.append(
            f"{what} cannot be sent to new processes, which will go without it: {reason}. "
            "Set it inside the function, or when a module is imported"
        )

    def _pack_settings(self) -> list[_Call]:
        calls = []
        for what, fn, args in interpreter_settings.settings():
            self._needs_imports |= fn is interpreter_settings.set_handler
            try:
                calls.append(self._pack_call(what, what, fn, *args))
            except Exception as error:
                self._complain(what, str(error))
        return calls

    def _add_change(self, name: str, found: user_modules.Found) -> None:
        change = found.change
        what = module_changes.spell(name, change.path)
        if _is_replacement(name, change):
            self._replacements.add(id(change.value))
        try:
            call = self._pack_call((name, what), what, _change, name, *change)
        except Exception as error:
            self._replacements.discard(id(change.value))
            if found.maker != user_modules.RUN:  # the function will set it again
                self._complain(f"the value that was set in {what}", str(error))
        else:
            self._changes.append((found.after, call))

    def pack(
        self,
        payload: Any = None,
        buffers: list[pickle.PickleBuffer] | None = None,
        first: Any = None,
    ) -> bytes:
        """Pickle a tuple of ``first``, the changes and the payload.

        Settings come after those, because they may break an import.
        """
        file = io.BytesIO()
        packer = Packer(
            file, self._imports, self._replacements, None if buffers is None else buffers.append
        )
        first = _Call(_last, _Call(module_reloads.adopt_sources, self.versions), first)
        before = [_Call(_reload, *item) for item in self.versions.items()]
        before += [_Call(_keep_only, set(self.sums)), *(call for _, call in self._changes)]
        packer.dump((first, before, payload, self._settings, payload and Links(packer)))
        return file.getvalue()


def pack_with(payload: Any, buffers: list[pickle.PickleBuffer], initializer: Any) -> bytes:
    """Pickle a payload with the state of the modules that it leads to, and warn of any gaps."""
    imports: set[str] = set()
    first = initializer and (_Call(globals_of, initializer), _Call(call_early, initializer))
    if user_modules.has_modules():
        Packer(scan.Discard(), imports, take_buffer=lambda buffer: None).dump((first, payload))
    state = ScriptState(imports, initializer is not None)
    pickled = state.pack(payload, buffers, first)
    for text in state.problems + state.edits:
        warn(text)
    return pickled
