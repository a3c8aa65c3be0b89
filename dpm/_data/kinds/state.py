"""``world.state``: values that every member holds alike."""

import itertools
from typing import Any

from dpm import _core
from dpm._base import copies, devices, equality, footprints, mpi_library
from dpm._base.errors import UsageError
from dpm._base.footprints import Footprint
from dpm._data import packing
from dpm._data.datum import Datum
from dpm._data.first_values import FirstValues, Labelled
from dpm._data.kind import Kind, Scope
from dpm._data.kinds.array.blocks import Blocks
from dpm._data.kinds.rows.shares import Shares


def _list_digests(packed: list[Datum]) -> dict[str, list[tuple[bytes, int]]]:
    runs = itertools.groupby(packed, lambda it: it[2])
    return {name: [(spec, digest) for _, spec, _, _, digest in run] for name, run in runs}


def _describe_difference(roots: Any, own: Any, rank: int) -> str | None:
    if equality.same(own, roots):
        return None
    first, second = f"{roots!r:.200}", f"{own!r:.200}"
    if first == second:
        return f"ranks 0 and {rank} have different values that both begin {second}"
    return f"rank 0 has {first}, but rank {rank} has {second}"


class Values(Kind[Any]):
    """The value of each field."""

    noun = "state"
    field = "the field {!r} of world.state"

    def __init__(self) -> None:
        super().__init__()
        self._problem: str | None = None  # found between two steps, for ``pack`` to raise
        self.data: dict[type, Any] = {}  # every kind, once this entry has declared some of this one
        self.first_values = FirstValues()
        # The names whose tensors have yet to go to this member's device, and every kind like this.
        self.unplaced: set[str] = set()
        self.peers: list[Values] = [self]

    def update(self, values: Any) -> None:  # type: ignore[override]
        """A cluster takes over what it has read from a checkpoint."""
        super().update(values)
        self.unplaced |= getattr(values, "unplaced", set())

    def place(self, name: str, first: Any = None, others: Any = None) -> None:
        """Bring the tensors of a value that has arrived to this member's device.

        That is where those of its ``first`` value are, or else those of the ``others``.
        """
        if name not in self.unplaced:
            return
        self.unplaced.remove(name)
        if name not in self or not (own := footprints.survey(self[name])).residents:
            return
        models = footprints.survey(first).residents or footprints.survey(others).residents
        chosen = devices.choose(own.residents, models)
        if all(it.device == chosen[id(it)] for it in own.residents):
            return
        rest = [(kind, key) for kind in self.peers for key in kind.unplaced & kind.keys()]
        surveys = {at: footprints.survey(kind[key]) for at, (kind, key) in enumerate(rest)}
        group, found = [(self, name)], [own]
        for footprint in found:  # what shares with it must be copied along
            for at in [at for at, it in surveys.items() if footprints.shares(footprint, it)]:
                group.append(rest[at])
                found.append(surveys.pop(at))
        whole = footprints.survey(values := [kind[key] for kind, key in group])
        chosen = devices.choose(whole.residents, models[:1]) | chosen
        for (kind, key), value in zip(group, copies.relocate(values, whole, chosen), strict=True):
            kind[key] = value
            kind.unplaced.discard(key)

    def labelled(self) -> Labelled:
        """Return the present values."""
        return {self.field.format(name): value for name, value in self.items()}

    def collect(self, job: _core.Job, is_for_move: bool) -> None:
        """Look now, since a block leaves its buffer before the data is packed."""
        self._problem = _find_view_of_split_data(self.data, self.labelled()) if self.data else None

    def unbind(self) -> None:
        super().unbind()
        self.data, self.first_values = {}, FirstValues()

    def pack(self, is_for_move: bool) -> list[Datum]:
        if self._problem:
            raise UsageError(self._problem)
        values = self.items()
        return [it for k, v in values for it in packing.pack(self.noun, k, v, self.field.format(k))]

    def summarize(self, packed: list[Datum]) -> str:
        return str(sorted(_list_digests(packed).items())) if packed else ""

    def reconcile(self, job: _core.Job, packed: list[Datum], occasion: str) -> str | None:
        """Equal values may have different pickles, so compare the values with rank 0's."""
        comm, digests = mpi_library.large(job.inner), _list_digests(packed)
        roots = comm.bcast(digests)
        in_doubt = comm.allreduce({it for it in digests if roots.get(it) != digests[it]}, set.union)
        firsts = comm.bcast([it for it in packed if it[2] in in_doubt])
        for name in {**roots, **self}:
            problem = None
            if name not in roots or name not in self:
                problem = f"only one of ranks 0 and {job.rank} has it"
            elif roots[name] != digests[name]:
                ((_, value),) = packing.unpack([it for it in firsts if it[2] == name])
                problem = _describe_difference(value, self[name], job.rank)
            if problem:
                return (
                    f"members disagree on {self.field.format(name)}: {problem}. State must "
                    "be the same everywhere; keep per-member values in a tally or in rows"
                )
        return None

    def unpack(self, job: _core.Job, data: list[Datum]) -> None:
        self.update(packing.unpack(data))


KIND = Values


class State:
    """A handle to the replicated values, which are its attributes."""

    __slots__ = ("__scope",)
    __scope: Scope

    def __init__(self, scope: Scope, name: str) -> None:
        object.__setattr__(self, "_State__scope", scope)

    def __fields(self, name: str = "") -> dict[str, Any]:
        scope = self.__scope
        if not scope.ok:
            scope.check("world.state")
        fields: Values = scope.data[Values]
        if name in fields.unplaced:
            fields.place(name)
        if scope.on_use and name:
            scope.on_use(fields, name)
        return fields

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_State__")) or name not in (fields := self.__fields(name)):
            raise AttributeError(f"world.state has no field {name!r}")
        return fields[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self.__fields(name)[name] = value

    def __delattr__(self, name: str) -> None:
        getattr(self, name)
        del self.__fields()[name]

    def __dir__(self) -> list[str]:
        return list(self.__fields())

    def __repr__(self) -> str:
        return f"<dpm state {self.__scope.data[Values] if self.__scope.ok else ''}>"


def _find_view_of_split_data(data: dict[type, Any], values: Labelled) -> str | None:
    """Describe a value that shares memory with an array or with rows, which a resize deals anew."""
    values = {label: it for label, it in values.items() if type(it) not in footprints.SCALARS}
    if not values or not (data[Blocks] or data[Shares]):
        return None
    split = {f"array {name!r}": block.with_ghosts for name, block in data[Blocks].items()}
    split |= {f"rows {name!r}": share for name, share in data[Shares].items()}
    if footprints.is_plainly_unshared(*values.values(), *split.values()):
        return None
    locals_ = {
        what: Footprint({id(it): it}, []) if isinstance(it, list) else footprints.survey(it)
        for what, it in split.items()
    }
    for label, value in values.items():
        footprint = footprints.survey(value)
        for what, local in locals_.items():
            if footprints.shares(footprint, local):
                return (
                    f"{label} shares memory with {what}, and cannot do so after a resize. Give it "
                    "a copy, as in x.local.copy(), or take the view anew at each entry without "
                    "declaring it"
                )
    return None


def take_first_values(scope: Scope, new: Labelled, must_copy: bool) -> Labelled:
    """Return what new fields or attributes are to hold."""
    if all(type(value) in footprints.SCALARS for value in new.values()):
        return new
    if must_copy and (problem := _find_view_of_split_data(scope.data, new)):
        raise UsageError(problem)
    kinds = [kind for kind in scope.data.values() if isinstance(kind, Values)]
    declared = {label: it for kind in kinds for label, it in kind.labelled().items()}
    first_values: FirstValues = scope.data[Values].first_values
    return first_values.take(new, declared, scope.count_steps(), must_copy)


def declare(scope: Scope, initial: dict[str, Any]) -> State:
    fields, new = scope.data[Values], {}
    fields.data = scope.data
    for name, value in initial.items():
        fields.place(name, value, initial)
        if name not in fields:
            new[name] = value
        elif type(value) not in footprints.SCALARS:
            fields.first_values.note(fields.field.format(name), value)
    if new:
        labelled = {fields.field.format(name): value for name, value in new.items()}
        fields.update(zip(new, take_first_values(scope, labelled, True).values(), strict=True))
    return scope.handle("all of the state", "", State)
