"""Sending a function with what ``functools.lru_cache`` has kept of its results.

A worker that worked those out again could get others, as after a global has changed.
"""

import functools
import gc
import weakref
from collections.abc import Iterator
from typing import Any

from dpm._base import payloads
from dpm._shipping.originals import is_data

Entry = tuple[tuple[Any, ...], dict[str, Any], Any]  # arguments, keywords, and the result

_given = weakref.WeakKeyDictionary[Any, tuple[list[Any], list[Entry]]]()


def _list_entries(cached: Any) -> Iterator[Entry]:
    """Only the garbage collector is shown them: any links, the dict, the function and a mark."""
    held, is_typed = gc.get_referents(cached), cached.cache_parameters()["typed"]
    end = max(index for index, it in enumerate(held) if type(it) is object)
    links, results, mark = held[1 : end - 2], held[end - 2], held[end]
    if links:
        step = len(links) // len(results)
        linked = dict(zip(links[::step], links[1::step], strict=True))
        results = {key: linked[key] for key in results}
    for key, result in list(results.items()):
        key = key if type(key) is tuple else (key,)
        count = next((n for n, it in enumerate(key) if it is mark), len(key) // (1 + is_typed))
        pairs = key[count + 1 :][: (len(key) - count * (1 + is_typed)) // (2 + is_typed) * 2]
        arguments = key[:count], dict(zip(pairs[::2], pairs[1::2], strict=True))
        if is_data([key, result]) or payloads.checksum([arguments, result]) is not None:
            yield *arguments, result


def reduce(cached: Any) -> Any:
    make, arguments, attributes = payloads.reduce_cached(cached)
    if entries := list(_list_entries(cached)):
        return _make, arguments, (attributes, entries), None, None, _fill
    return make, arguments, attributes


def _make(fn: Any, parameters: dict[str, Any]) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return replayed.pop() if replayed else fn(*args, **kwargs)

    made, replayed = functools.lru_cache(**parameters)(call), list[Any]()
    _given[made] = replayed, []
    return made


def _fill(cached: Any, state: tuple[dict[str, Any], list[Entry]]) -> None:
    vars(cached).update(state[0])
    _given[cached][1].extend(state[1])
    reset(cached)


def reset(cached: Any) -> None:
    """Leave in it only what the sender's has."""
    cached.cache_clear()
    replayed, entries = _given.get(cached, ([], []))
    for args, kwargs, result in entries:
        replayed[:] = [result]
        cached(*args, **kwargs)
    replayed.clear()
