"""Checking JSON from outside against a form, before any of it is used.

| A form that is       | takes                                    |
| a type               | a value of just that type                |
| ``float``            | any finite number                        |
| a range              | an integer in it                         |
| a pattern            | a string that it matches whole           |
| ``[form]``           | a list of such                           |
| ``{"key": form}``    | an object with at least those keys       |
| ``{form: form}``     | an object with any number of such pairs  |
| ``(form, None)``     | such, or null                            |
| ``(form, [form])``   | such, or a list of such                  |
"""

import re
import reprlib
import sys
from collections.abc import Iterator
from typing import Any

_NOUNS = {str: "a string", bool: "true or false", list: "a list", dict: "an object"}


def _unmet(value: Any, form: Any) -> str | None:
    """Say what the value itself should be, if it is not."""
    if isinstance(form, range):
        fits = type(value) is int and value in form
        return None if fits else f"an integer from {form.start} to {form.stop - 1}"
    if isinstance(form, re.Pattern):
        fits = type(value) is str and form.fullmatch(value) is not None
        return None if fits else f"a string of the form {form.pattern}"
    if form is float:
        fits = type(value) in (int, float) and abs(value) <= sys.float_info.max
        return None if fits else "a finite number"
    kind = form if isinstance(form, type) else type(form)
    return None if type(value) is kind else _NOUNS[kind]


def _problems(value: Any, form: Any, where: str) -> Iterator[str]:
    if isinstance(form, tuple):
        is_list = isinstance(form[1], list) and type(value) is list
        if value is not None or form[1] is not None:
            yield from _problems(value, form[is_list], where)
    elif wanted := _unmet(value, form):
        yield f"{where} must be {wanted}, not {reprlib.repr(value)}"
    elif isinstance(form, list):
        for index, item in enumerate(value):
            yield from _problems(item, form[0], f"{where}[{index}]")
    elif isinstance(form, dict):
        for key, inner in form.items():
            if not isinstance(key, str):
                for name, item in value.items():
                    yield from _problems(name, key, f"each key of {where}")
                    yield from _problems(item, inner, f"{where}[{name!r:.80}]")
            elif key in value:
                yield from _problems(value[key], inner, f"{where}[{key!r}]")
            else:
                yield f"{where} lacks {key!r}"


def find_problem(value: Any, form: Any, name: str) -> str | None:
    """Describe the first way in which the value of that name departs from the form."""
    return next(_problems(value, form, name), None)
