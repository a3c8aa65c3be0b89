"""What calls into Python, NumPy, mpi4py and PyTorch do with their arguments."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from dpm._fingerprint.flow.usage import Usage, Write, kind_of_write
from dpm._fingerprint.flow.values import (
    CLOCK,
    UNKNOWN,
    Items,
    Within,
    is_abstract,
    is_clock,
    is_constant,
)
from dpm._fingerprint.nodes import ABSENT

CLOCKS = frozenset(
    """time time_ns perf_counter perf_counter_ns monotonic monotonic_ns process_time thread_time
    process_time_ns Wtime now utcnow""".split()  # noqa: SIM905
)
# By its package, the name in a fingerprint of each generator that is the whole process's.
GENERATORS = {"numpy.random": "np.random", "random": "random", "torch": "torch.random"}

_COLLECTIVES = """Reduce Allreduce Gather Gatherv Allgather Allgatherv Scatter Scatterv Alltoall
    Alltoallv Alltoallw Reduce_scatter Reduce_scatter_block Scan Exscan Neighbor_allgather
    Neighbor_allgatherv Neighbor_alltoall Neighbor_alltoallv Neighbor_alltoallw""".split()  # noqa: SIM905
# The place and the keyword of the argument that a call fills.
_OUTPUTS = {
    **{name: (1, "recvbuf") for it in _COLLECTIVES for name in (it, f"I{it.lower()}")},
    **dict.fromkeys(["Recv", "Irecv", "Get", "Rget", "Read", "Read_all"], (0, "buf")),
    **dict.fromkeys(["Read_at", "Read_at_all"], (1, "buf")),
    **dict.fromkeys(["Sendrecv", "Isendrecv"], (3, "recvbuf")),
    "copyto": (0, "dst"),
    "readinto": (0, "buffer"),
    "read_direct": (0, "dest"),
}
_REPLACING = {"fill", "clear", "seek", "seed", "manual_seed", "zero_", "fill_", "copy_"}
_ADDING = {"append", "appendleft", "extend", "add", "update"}
_IN_PLACE = {"at", "put", "place", "putmask", "fill_diagonal", "shuffle", "sort", "partition"}
_IN_PLACE |= {
    "reverse",
    "rotate",
    "setdefault",
    "subtract",
    "discard",
    "Sendrecv_replace",
    "setattr",
    "setitem",
}
_READING_PACKAGES = {"builtins", "collections", "math", "numpy", "mpi4py", "dpm"}
_SHAPE_ONLY = {"empty_like", "zeros_like", "ones_like", "shape", "size", "ndim"}
_VIEWS = {"reshape", "ravel", "view", "transpose", "swapaxes", "squeeze"}
_PURE = range, slice, min, max, abs, int, bool


def _package_of(fn: Any, holder: Any) -> str:
    if holder is ABSENT:
        return "numpy" if type(fn) is np.ufunc else str(getattr(fn, "__module__", ""))
    return str(type(holder).__module__)


def _is_global_generator(holder: Any) -> bool:
    modules = sys.modules.get("random"), sys.modules.get("numpy.random.mtrand")
    return any(holder is getattr(m, name, ABSENT) for m in modules for name in ("_inst", "_rand"))


def _buffer_in(message: Any) -> Any:
    """mpi4py takes a buffer in a list too, with its counts and datatype."""
    return message.items.get(0, UNKNOWN) if type(message) is Items else message


class Call:
    """One call of a function that has no source of the user's. ``holder`` is that of a method."""

    def __init__(
        self, usage: Usage, use: Callable[[Any], None], fn: Any, name: str, holder: Any = ABSENT
    ) -> None:
        self._usage, self._use = usage, use
        self._fn, self._name, self._holder = fn, name, holder
        self._package = _package_of(fn, holder)

    def _evaluate(self, args: list[Any]) -> Any:
        """Return the result of a call that reads no data and changes none, or else ABSENT."""
        fn, name, holder = self._fn, self._name, self._holder
        has_array = bool(args) and type(args[0]) is np.ndarray
        try:
            if any(fn is it for it in _PURE) and all(map(is_constant, args)):
                return fn(*args)
            if fn is len and (has_array or type(args[0]) is tuple):
                return len(args[0])
            if type(holder) is np.ndarray and name in _VIEWS and holder.flags.c_contiguous:
                return getattr(holder, name)(*args) if is_constant(tuple(args)) else ABSENT
            if name in ("Get_rank", "Get_size") and self._package.startswith("mpi4py"):
                return getattr(holder, name)()
        except Exception:
            return UNKNOWN
        return UNKNOWN if has_array and name in _SHAPE_ONLY else ABSENT

    def _find_output(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Take out of the arguments the one that the call fills without reading it."""
        place, keyword = _OUTPUTS.get(self._name, (-1, "output" if "output" in kwargs else "out"))
        if type(self._fn) is np.ufunc:
            place = self._fn.nin
        elif self._name in ("Bcast", "Ibcast") and self._package.startswith("mpi4py"):
            root = kwargs.get("root", args[1] if args[1:] else 0)
            is_receiver = type(root) is int and self._holder and root != self._holder.rank
            place, keyword = (0, "buf") if is_receiver else (-1, "")
        in_place = getattr(sys.modules.get("mpi4py.MPI"), "IN_PLACE", ABSENT)
        if "where" in kwargs or any(it is in_place for it in (*args, *kwargs.values())):
            return ABSENT
        return args.pop(place) if 0 <= place < len(args) else kwargs.pop(keyword, ABSENT)

    def _draw(self) -> bool:
        """Return whether this is a call on a generator that is the whole process's."""
        package = next((it for it in GENERATORS if self._package.startswith(it)), None)
        if package is None or not (self._holder is ABSENT or _is_global_generator(self._holder)):
            return False
        slot = None, f".{GENERATORS[package]}"
        if self._name in ("seed", "manual_seed"):
            self._usage.store(slot, UNKNOWN)
        elif "rand" in self._package + self._name and self._name != "default_rng":
            self._usage.load(slot, ABSENT)
            self._usage.note(slot, Write.OTHER)
        return True

    def follow(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        usage, name, holder = self._usage, self._name, self._holder
        if name in CLOCKS and all(map(is_constant, args)):
            return CLOCK
        if not kwargs and (value := self._evaluate(args)) is not ABSENT:
            return value
        if name.endswith("_init") and (found := _OUTPUTS.get(name.removesuffix("_init"))):
            usage.standing.append(_buffer_in(kwargs.get(found[1], [*args, None, None][found[0]])))
        for buffer in usage.standing if name in ("Start", "Startall") else ():
            usage.overwrite(buffer, Write.OTHER)
        is_timing = holder is CLOCK or any(map(is_clock, args[: 2 if self._fn is max else 1]))
        written = kind_of_write(args[-1]) if args else Write.CONSTANT
        output = self._find_output(args, kwargs)
        is_partial = "where" in kwargs or name in _IN_PLACE or name[:1].isupper()
        may_write = self._package.partition(".")[0] not in _READING_PACKAGES
        for argument in (*args, *kwargs.values()):
            self._use(argument)
            if (may_write or is_partial) and output is ABSENT and "end" not in name[-4:]:
                usage.change(_buffer_in(argument), Write.OTHER)
        if output is not ABSENT:
            usage.overwrite(_buffer_in(output), Write.OTHER)
            return UNKNOWN if name[:1].isupper() else output
        if self._draw() or holder is ABSENT:
            return CLOCK if is_timing else UNKNOWN
        if name in _REPLACING and not is_abstract(holder):
            usage.overwrite(holder, written)
        elif name in _ADDING and (type(holder) is Within or isinstance(holder, (list, set, dict))):
            usage.change(holder, written)
        else:
            self._use(holder)
            if may_write or name in _IN_PLACE or name.startswith(("pop", "insert", "remove")):
                usage.change(holder, Write.OTHER)
        return CLOCK if is_timing else UNKNOWN if is_abstract(holder) else Within(holder)
