"""Recognising what ``functools.singledispatch`` makes, which has no type of its own."""

import functools
from types import FunctionType

_DISPATCHER = functools.singledispatch(len).__code__  # type: ignore[attr-defined]


def is_dispatcher(value: object) -> bool:
    return type(value) is FunctionType and value.__code__ is _DISPATCHER
