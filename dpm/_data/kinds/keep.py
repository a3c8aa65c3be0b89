"""``world.keep``: attributes of the caller's objects, which are kept as ``world.state`` is."""

from typing import Any

from dpm import _core
from dpm._base import checks
from dpm._base.errors import refusal
from dpm._data.kind import Scope
from dpm._data.kinds.state import Pickles, Values, unshared


def _name_of(key: str) -> str:
    return key.rpartition(".")[0]


class Attributes(Values):
    """Each value under "name.attribute". ``bound`` has the object that it is an attribute of."""

    noun = "keep"
    field = "the attribute {!r} of world.keep"

    def __init__(self) -> None:
        super().__init__()
        self._will_move = False

    def read(self) -> None:
        """Take the present values. One that the caller has deleted stays as it was."""
        for key, holder in self.bound.items():
            self[key] = getattr(holder, key.rpartition(".")[2], self[key])

    def names(self) -> set[str]:
        return set(map(_name_of, self))

    def keep_only(self, names: set[str]) -> None:
        super().keep_only({key for key in self if _name_of(key) in names})

    def drop(self, name: str, is_replayed: bool) -> None:
        self.bound = {key: it for key, it in self.bound.items() if _name_of(key) != name}
        super().drop(name, is_replayed)

    def checksums(self) -> dict[str, int]:
        self.read()
        return super().checksums()

    def whole(self, job: _core.Job, name: str) -> Any:
        self.read()
        return {key: value for key, value in self.items() if _name_of(key) == name}

    def detach(self) -> None:
        self._will_move = True

    def unbind(self) -> None:
        """Take copies, since a survivor's object lives on and its set-up may reset it in place."""
        if self._will_move:
            self.read()
            self.update({key: unshared(self[key]) for key in self.bound})
        self._will_move = False
        super().unbind()

    def summarize(self) -> Pickles:
        self.read()
        return super().summarize()


KIND = Attributes


def declare(scope: Scope, name: Any, holder: Any, attributes: tuple[Any, ...]) -> None:
    kept: Attributes = scope.data[Attributes]
    what = f"keep({checks.text(name, 'the name of keep')!r})"
    if not attributes:
        raise refusal(TypeError(f"{what} needs the names of the attributes to keep"))
    for attribute in attributes:
        if not checks.text(attribute, f"each attribute of {what}").isidentifier():
            raise refusal(ValueError(f"{what} needs names of attributes, not {attribute!r}"))
        if f"{name}.{attribute}" not in kept and not hasattr(holder, attribute):
            problem = f"{type(holder).__name__} has no attribute {attribute!r}"
            raise refusal(ValueError(f"{what}: {problem}. Give it its first value before"))
    kept.read()
    for attribute in attributes:
        key = f"{name}.{attribute}"
        kept.setdefault(key, getattr(holder, attribute, None))
        try:
            setattr(holder, attribute, kept[key])  # also the first time, to find out if it can be
        except AttributeError as error:
            if key not in kept.bound:
                del kept[key]
            raise refusal(TypeError(f"{what} cannot set {attribute!r}: {error}")) from None
        kept.bound[key] = holder
