"""``world.keep`` of state that its holder saves and loads, as by ``state_dict``."""

from collections.abc import Callable, Container, Iterator
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from dpm import _core
from dpm._base import checks, equality, exact_pickles, footprints, mpi_library, payloads, tensors
from dpm._base.errors import UsageError, refusal
from dpm._data import held_tensors, packing
from dpm._data.datum import Datum
from dpm._data.kind import Kind, Scope
from dpm._fingerprint import sources

_T = TypeVar("_T")
UNSAVED = 0  # the checksum of a name whose ``save`` has yet to be called
_ROUNDING = 256  # in units of the last place of an array's largest value
_UNREDUCED = (
    "world.keep({0!r}) has gradients that one member has accumulated, and on more members each "
    "would count them. Make one step of world.steps() for each step of the optimiser. If you "
    "reduce them in every step, call world.scratch({0!r})"
)


class Holder(NamedTuple):
    save: Callable[..., Any]
    load: Callable[[Any], object]
    is_alike: bool = False  # whether ``save`` must give the same on all members


class Loadable(Kind[_T]):
    """What each ``save`` gave at the last pause. ``bound`` has the holders."""

    is_lent = True
    call: ClassVar[str]  # the method of World

    def __init__(self) -> None:
        super().__init__()
        self.problems: dict[str, str] = {}  # by name, as found between steps; ``pack`` raises them
        # In a cell, the names whose save at the present size cannot be compared with the item.
        self.unlike: set[str] = set()

    def label(self, name: str) -> str:
        return f"world.{self.call}({name!r})"

    def begin(self, scope: Scope, name: str) -> None:
        """Make the item of a name that is new. Collective."""
        raise NotImplementedError

    def save(self, scope: Scope, name: str) -> None:
        """Bring the item up to date. Collective."""
        raise NotImplementedError

    def load(self, scope: Scope, name: str) -> None:
        """Give the item to its holder, unless nothing has been saved yet. Collective."""
        raise NotImplementedError

    def compare(self, scope: Scope, name: str) -> str | None:
        """Save again, and say on all members what differs from the item. Collective."""
        raise NotImplementedError

    def is_reproduced(self, scope: Scope, name: str) -> bool:
        """Whether another save gives the item. Collective."""
        return self.compare(scope, name) is None

    def save_all(self, scope: Scope) -> None:
        for name in sorted(self.bound):
            self.save(scope, name)

    def find_problem(self) -> str | None:
        return next((it for name, it in self.problems.items() if name in self), None)

    def find_skipped(self, scope: Scope) -> str | None:
        """A rehearsal is back at the loop. Describe a declaration that it has not come to."""
        skipped = (it for it in self.keys() - self.bound if (self.noun, it) not in scope.borrowed)
        if (name := min(skipped, default=None)) is None:
            return None
        return (
            f"a later entry would come to the loop without calling {self.label(name)}. Call it "
            "before the loop, and outside any phase or world.once. If its state is no longer "
            f"needed, call world.drop({name!r})"
        )

    def find_loss(self, scope: Scope, trusted: Container[str]) -> str | None:
        """An entry is back at the loop. Describe what a holder lacks. Collective."""
        for name in sorted(self.bound):
            if name not in trusted and (difference := self.compare(scope, name)):
                return (
                    f"{self.label(name)} would not restore its state: when a later entry comes to "
                    f"the loop, {difference}. Load all that is saved, and give first values before "
                    f"that call. If the difference is harmless, call world.scratch({name!r})"
                )
        return None

    def mend(self, scope: Scope, trusted: Container[str]) -> str | None:
        """Load again what other code has changed, and describe any lasting harm. Collective."""
        for name in sorted(it for it in self.bound if it not in trusted):
            if self.compare(scope, name):
                self.load(scope, name)
                if difference := self.compare(scope, name):
                    return f"{self.label(name)} has not restored its state: {difference}"
        return None

    def pack(self, is_for_move: bool) -> list[Datum]:
        if problem := self.find_problem():
            raise UsageError(problem)
        return []


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or tensors.is_tensor(value)


def _is_rounding(pair: equality.Pair) -> bool:
    """A library may hold its values in another basis or unit than it saves."""
    a, b = pair[:2]
    if type(a) is not type(b) or not isinstance(a, (float, complex, np.inexact, np.ndarray)):
        return False
    a, b = np.asarray(a), np.asarray(b)
    if (a.shape, a.dtype) != (b.shape, b.dtype) or a.dtype.kind not in "fc":
        return False
    largest = np.abs(a[np.isfinite(a)]).max(initial=0)
    return a.itemsize > 2 and np.allclose(a, b, 0, _ROUNDING * np.spacing(largest), equal_nan=True)


def _describe(pair: equality.Pair, first: str, second: str) -> str:
    part = f"its state{pair.path}"
    if _is_array(pair.a) or (a := f"{pair.a!r:.80}") == (b := f"{pair.b!r:.80}"):
        return f"{part} has other values {second} than {first}"
    return f"{part} is {b} {second}, but {a} {first}"


def _find_other_gradient(a: dict[str, Any], b: dict[str, Any]) -> str | None:
    paths = (it for it in a | b if not equality.same(a.get(it), b.get(it)))
    return next((f"the gradient of its state{it}" for it in paths), None)


class Saved(NamedTuple):
    """A checkpoint has it as a plain tuple."""

    state: Any
    gradients: dict[str, Any]
    flags: dict[str, bool]
    # One member alone was accumulating the gradients. Reducing them later would count each copy.
    is_unreduced: bool = False


class Pickles(Loadable[bytes]):
    """Rank 0's value of each ``save`` in a pickled Saved. Empty until the first call."""

    noun, call = "saved", "keep"

    def __init__(self) -> None:
        super().__init__()
        self._held: dict[str, held_tensors.Held] = {}
        self._accumulations: dict[str, held_tensors.Accumulation] = {}  # in a world of one

    def _ask(self, name: str) -> Saved:
        state = (save := self.bound[name].save)()
        held = self._held[name] = held_tensors.find(state, save)
        return Saved(state, held_tensors.get_gradients(held), held_tensors.get_flags(held, save))

    def _open(self, name: str) -> Saved:
        return Saved(*payloads.loads(self[name]))

    def _follow(self, scope: Scope, name: str) -> None:
        if scope.size == 1 and name not in self._accumulations:
            self._accumulations[name] = held_tensors.Accumulation(self._held[name])

    def _is_accumulating(self, name: str) -> bool:
        return name in self._accumulations and self._accumulations[name].is_pending()

    def find_unreduced(self, scope: Scope) -> str | None:
        names = (it for it in self.bound if not scope.is_scratch(it) and self._is_accumulating(it))
        return next((_UNREDUCED.format(it) for it in names), None)

    def lent(self) -> Iterator[tuple[str, Any]]:
        return ((name, it) for name in self.bound for it in self._held.get(name, {}).values())

    def unbind(self) -> None:
        super().unbind()
        self._held.clear()
        while self._accumulations:
            self._accumulations.popitem()[1].end()

    def begin(self, scope: Scope, name: str) -> None:
        self[name] = b""
        if self.bound[name].is_alike:
            self._share(scope.job, name, tuple(self._ask(name)))
            self._follow(scope, name)

    def _share(self, job: _core.Job, name: str, value: Any) -> None:
        def dump() -> bytes:
            what = f"the state of {self.label(name)}"
            return exact_pickles.dumps(value, what, footprints.find_spans(value))

        pickled = checks.checked(job, "keep", dump) if job.rank == 0 else b""
        checks.agree(job, f"keep({name!r})")
        self[name] = mpi_library.share_bytes(job.inner, pickled)

    def save(self, scope: Scope, name: str) -> None:
        job, (state, gradients, flags, _), found = scope.job, self._ask(name), None
        is_unreduced = self._is_accumulating(name) and not scope.is_scratch(name)
        self._share(job, name, (state, gradients, flags, is_unreduced))
        self._follow(scope, name)
        is_alike = self.bound[name].is_alike
        if job.rank and (is_alike or self._held[name]):
            roots, root_gradients, *_ = self._open(name)
            if is_alike and (pair := next(equality.find_differences(roots, state), None)):
                found = (
                    f"{_describe(pair, 'on rank 0', f'on rank {job.rank}')}. Make it the same. To "
                    "give every member rank 0's, pass save=obj.state_dict, load=obj.load_state_dict"
                )
            elif gradient := _find_other_gradient(root_gradients, gradients):
                found = (
                    f"{gradient} differs between ranks 0 and {job.rank}. Reduce the gradients in "
                    "every step, or end each step with zero_grad()"
                )
        self.problems.pop(name, None)
        if found := first_of_all(job, found):
            self.problems[name] = f"members disagree on {self.label(name)}: {found}"

    def load(self, scope: Scope, name: str) -> None:
        if not self[name]:
            return
        state, gradients, flags, is_unreduced = self._open(name)
        if is_unreduced and scope.size > 1:
            raise UsageError(f"{_UNREDUCED.format(name)}. Resume this checkpoint on one member")
        saved, load = held_tensors.list_all(state), self.bound[name].load
        load(state)
        if not saved:
            return
        self._ask(name)
        held_tensors.set_flags(held := self._held[name], self.bound[name].save, flags)
        held_tensors.set_gradients(held, gradients)
        self._follow(scope, name)
        # A rehearsal cannot tell if a holder that outlasts the entry has had them all along.
        is_users = hasattr(load, "__code__") and sources.is_users_file(load.__code__.co_filename)
        own = held_tensors.find_unlike(held, saved) if is_users else None
        if path := first_of_all(scope.job, own and f"its state{own}"):
            raise refusal(UsageError(f"{self.label(name)} has not restored {path}"))

    def compare(self, scope: Scope, name: str) -> str | None:
        (state, gradients, flags, _), job, found = self._ask(name), scope.job, None
        if self[name] and (job.rank == 0 or self.bound[name].is_alike):
            saved, saved_gradients, saved_flags, _ = self._open(name)
            pairs = (it for it in equality.find_differences(saved, state) if not _is_rounding(it))
            found = next((_describe(it, "in the save", "then") for it in pairs), None)
            if not found and (gradient := _find_other_gradient(saved_gradients, gradients)):
                found = f"{gradient} differs from the saved one"
            if not found and (flag := min(flags.items() - saved_flags.items(), default=None)):
                found = f"its state{flag[0]} is {flag[1]}, unlike the saved one"
        return first_of_all(job, found)

    def checksum(self, name: str) -> int:
        return packing.digest_of(self[name]) if self[name] else UNSAVED

    def whole(self, job: _core.Job, name: str) -> Any:
        return self._open(name).state if self[name] else None

    def comparable(self, job: _core.Job, name: str) -> Any:
        """A function's value may depend on the size, and its library may have been closed."""
        return self._ask(name)[0] if name in self.bound and self.bound[name].is_alike else None

    def pack(self, is_for_move: bool) -> list[Datum]:
        own = (
            packing.of_bytes(self.noun, name, it, self.checksum(name)) for name, it in self.items()
        )
        return [*super().pack(is_for_move), *own]

    def unpack(self, job: _core.Job, data: list[Datum]) -> None:
        self.update({name: pickled for _, _, name, pickled, _ in data})


KIND = Pickles


def first_of_all(job: _core.Job, text: str | None) -> str | None:
    """Return the text of the lowest rank that has one. Collective."""
    if not job.agree("keep(compared)", 0, bool(text)):
        return None
    return next(filter(None, mpi_library.wrap(job.inner).allgather(text)), None)


def _find_holder(what: str, obj: Any, save: Any, load: Any) -> Holder:
    if obj is None:
        checks.function(save, f"save of {what}")
        checks.function(load, f"load of {what}")
        return Holder(save, load)
    if save is not None or load is not None:
        raise TypeError(f"{what} takes either an object, or save= and load=")
    if isinstance(obj, type) or not (
        hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict")
    ):
        raise TypeError(
            f"{what} needs the names of the attributes to keep, or an object with state_dict and "
            "load_state_dict, or save= and load="
        )
    return Holder(obj.state_dict, obj.load_state_dict, is_alike=True)


def declare(scope: Scope, kind: Loadable[Any], name: Any, given: Any, is_in_cell: bool) -> None:
    """``given`` has the caller's object, save and load."""

    def parse() -> Holder:
        what = f"{kind.call}({checks.text(name, f'the name of {kind.call}')!r})"
        if (kind.noun, name) in scope.borrowed:
            raise UsageError(f"a cell has called world.{what}. Give the job's another name")
        return _find_holder(what, *given)

    holder = checks.checked(scope.job, kind.call, parse)
    checks.agree(scope.job, f"{kind.call}({name!r}{', obj' * holder.is_alike})")
    if scope.will_repeat_drop(name):
        return
    with scope.rearranging(kind, name):
        if name in kind.bound:
            if not scope.job.agree(f"{kind.call}(again)", 0, kind.bound[name] != holder):
                return
            kind.save(scope, name)  # the state passes from the earlier holder to this one
            if problem := kind.problems.get(name):
                raise refusal(UsageError(problem))
        kind.bound[name] = holder
        is_new = name not in kind
        (kind.begin if is_new else kind.load)(scope, name)
        kind.unlike.discard(name)
        if is_in_cell and (is_new or not kind.is_reproduced(scope, name)):
            kind.unlike.add(name)
