"""The arguments of the user's function, apart from the world."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from dpm._base import checks


def _read_only(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    view = value.view()
    view.flags.writeable = False
    return view


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def parse(cls, args: tuple[Any, ...], kwargs: Any) -> "Arguments":
        if kwargs is not None and not isinstance(kwargs, Mapping):
            raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}")
        named = {checks.text(key, "each key of kwargs"): it for key, it in (kwargs or {}).items()}
        return cls(args, named)

    def labelled(self) -> dict[str, Any]:
        """Return each under the words by which a message names it."""
        by_place = {f"argument {number}": it for number, it in enumerate(self.args, 1)}
        return by_place | {f"argument {key!r}": self.kwargs[key] for key in sorted(self.kwargs)}

    @classmethod
    def from_labelled(cls, values: list[Any], keywords: list[str]) -> "Arguments":
        count = len(values) - len(keywords)
        named = dict(zip(sorted(keywords), values[count:], strict=True))
        return cls(tuple(values[:count]), {it: named[it] for it in keywords})

    def read_only(self) -> "Arguments":
        """Guard the arrays: a change to one would reach some members and not others."""
        named = {key: _read_only(value) for key, value in self.kwargs.items()}
        return Arguments(tuple(map(_read_only, self.args)), named)
