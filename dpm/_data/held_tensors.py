"""PyTorch's own tensors behind a ``state_dict``, which has their memory but not their gradients."""

import contextlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from dpm._base import equality, tensors
from dpm._core import objects_in

_MOST_OBJECTS = 100_000  # among which they are looked for

Held = dict[str, Any]  # by the path to their memory in the state


def _list_tensors(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if tensors.is_tensor(value):
        yield path, value
    elif isinstance(value, (Mapping, list, tuple)) and len(path) < 1000:  # it may hold itself
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _list_tensors(part, f"{path}[{key!r}]")


def list_all(state: Any) -> dict[str, Any]:
    return dict(_list_tensors(state)) if "torch" in sys.modules else {}


def _place_of(tensor: Any) -> Any:
    with contextlib.suppress(RuntimeError):  # a sparse one has no address
        return tensor.data_ptr(), tensor.shape
    return id(tensor)


def _reach_of(fn: Any) -> list[Any]:
    if not inspect.isfunction(fn):
        return [fn]
    variables = [fn.__globals__.get(name) for name in fn.__code__.co_names]
    return [fn.__closure__, fn.__defaults__, variables]


def find(state: Any, save: Any) -> Held:
    """``save`` has returned that state."""
    if not (given := list_all(state)):
        return {}
    reached = filter(tensors.is_tensor, objects_in(_reach_of(save), _MOST_OBJECTS))
    own = {_place_of(it): it for it in sorted(reached, key=lambda it: it.requires_grad)}
    return {path: own[at] for path, it in given.items() if (at := _place_of(it)) in own}


def find_unlike(held: Held, saved: dict[str, Any]) -> str | None:
    paths = (it for it in held if it in saved)
    return next(
        (it for it in paths if not equality.same(held[it].detach(), saved[it].detach())), None
    )


def get_gradients(held: Held) -> dict[str, Any]:
    return {path: it.grad for path, it in held.items() if it.is_leaf and it.grad is not None}


def set_gradients(held: Held, gradients: dict[str, Any]) -> None:
    for path, it in held.items():
        if it.is_leaf:
            it.grad = gradients[path].to(it.device) if path in gradients else None


def _list_flags(held: Held, save: Any) -> Iterator[tuple[Any, str, str]]:
    yield from ((it, "requires_grad", path) for path, it in held.items() if it.is_leaf)
    for path, module in getattr(getattr(save, "__self__", None), "named_modules", tuple)():
        yield module, "training", path


def get_flags(held: Held, save: Any) -> dict[str, bool]:
    """Return which parameters are frozen and which modules train. A state_dict has neither."""
    return {f"{path}.{key}": getattr(it, key) for it, key, path in _list_flags(held, save)}


def set_flags(held: Held, save: Any, flags: dict[str, bool]) -> None:
    for it, key, path in _list_flags(held, save):
        setattr(it, key, flags.get(f"{path}.{key}", getattr(it, key)))


class Accumulation:
    """Tells whether a gradient has been computed since the optimiser's last step."""

    def __init__(self, held: Held) -> None:
        """It follows the last parameter, which every backward pass reaches."""
        trained = [it for it in held.values() if it.is_leaf and it.requires_grad][-1:]
        self._hooks = [it.register_post_accumulate_grad_hook(self._note) for it in trained]
        self._noted: Any = None

    def _note(self, parameter: Any) -> None:
        self._noted = parameter, parameter._version, parameter.detach().flatten()[:64].clone()

    def is_pending(self) -> bool:
        if self._noted is None:
            return False
        it, version, values = self._noted
        is_unchanged = it._version == version and values.equal(it.detach().flatten()[:64])
        return is_unchanged and it.grad is not None and bool(it.grad.any())

    def end(self) -> None:
        for hook in self._hooks:
            hook.remove()
