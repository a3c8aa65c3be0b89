"""``world.keep``: attributes of the caller's objects, which are kept as ``world.state`` is."""

from typing import Any

from dpm import _core
from dpm._base import checks, footprints
from dpm._base.copies import copy_together
from dpm._base.errors import refusal
from dpm._data.datum import Datum
from dpm._data.first_values import Labelled
from dpm._data.kind import Scope
from dpm._data.kinds.state import Values, take_first_values

_LABEL = "the attribute {1!r} of world.keep({0!r})"


class Attributes(Values):
    """By name, the values of some attributes. ``bound`` has the object that holds each."""

    noun, is_lent = "keep", True
    field = "the attributes of world.keep({!r})"

    def __init__(self) -> None:
        super().__init__()
        self._will_move = False

    def read(self, name: str) -> None:
        """Take the present values. One that the caller has deleted stays as it was."""
        for attribute, holder in self.bound.get(name, {}).items():
            self[name][attribute] = getattr(holder, attribute, self[name][attribute])

    def labelled(self) -> Labelled:
        for name in self.bound:
            self.read(name)
        return {_LABEL.format(name, key): it for name in self for key, it in self[name].items()}

    def collect(self, job: _core.Job, is_for_move: bool) -> None:
        super().collect(job, is_for_move)
        for name, holders in self.bound.items():
            for attribute in (key for key, it in holders.items() if not hasattr(it, key)):
                self._problem = (
                    f"{_LABEL.format(name, attribute)} has been deleted, and would come back "
                    "with an old value. Set it to None instead"
                )

    def rebind(self, earlier: dict[str, Any]) -> None:
        for name in self.bound:
            self.read(name)
        super().rebind(earlier)
        for name, holders in self.bound.items():
            for attribute in holders.keys() & self[name].keys():
                setattr(holders[attribute], attribute, self[name][attribute])
            self.bound[name] = {key: it for key, it in holders.items() if key in self[name]}

    def checksum(self, name: str) -> int:
        self.read(name)
        return super().checksum(name)

    def whole(self, job: _core.Job, name: str) -> Any:
        self.read(name)
        return self[name]

    def detach(self) -> None:
        self._will_move = True

    def unbind(self) -> None:
        """Take copies, since a survivor's object lives on and its set-up may reset it in place."""
        if self._will_move and self.bound:
            kept, fields, sharers = self.labelled(), self.data[Values], {}
            if not footprints.is_plainly_unshared(kept, *fields.values()):
                found = {key: footprints.survey(it) for key, it in {None: kept, **fields}.items()}
                sharers = {n: fields[n] for n in footprints.find_sharers(found) if n is not None}
            attributes, sharers = copy_together((dict(self), sharers))
            self.update(attributes)
            fields.update(sharers)
        self._will_move = False
        super().unbind()

    def pack(self, is_for_move: bool) -> list[Datum]:
        for name in self.bound:
            self.read(name)
        return super().pack(is_for_move)


KIND = Attributes


def declare(scope: Scope, name: Any, holder: Any, attributes: tuple[Any, ...]) -> None:
    kept: Attributes = scope.data[Attributes]
    what = f"keep({checks.text(name, 'the name of keep')!r})"
    kept.read(name)
    kept.place(name, [getattr(holder, it, None) for it in attributes if isinstance(it, str)])
    kept.data, values, new = scope.data, dict(kept.get(name, {})), {}
    for attribute in attributes:
        if not checks.text(attribute, f"each attribute of {what}").isidentifier():
            raise refusal(ValueError(f"{what} needs names of attributes, not {attribute!r}"))
        if attribute not in values and not hasattr(holder, attribute):
            problem = f"{type(holder).__name__} has no attribute {attribute!r}"
            raise refusal(ValueError(f"{what}: {problem}. Give it its first value before"))
        present = getattr(holder, attribute, None)
        if attribute not in values:
            new[attribute] = present
        elif present is not values[attribute]:
            scope.data[Values].first_values.note(_LABEL.format(name, attribute), present)
    labelled = {_LABEL.format(name, attribute): value for attribute, value in new.items()}
    values.update(zip(new, take_first_values(scope, labelled, False).values(), strict=True))
    for attribute in attributes:
        try:
            setattr(holder, attribute, values[attribute])  # at first, to find out if it can be
        except AttributeError as error:
            raise refusal(TypeError(f"{what} cannot set {attribute!r}: {error}")) from None
    kept[name] = values
    kept.bound[name] = kept.bound.get(name, {}) | dict.fromkeys(attributes, holder)
