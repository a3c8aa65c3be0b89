"""The memory that values hold on devices, and which device it is to be on in another process.

A *resident* is a PyTorch storage on a device, or a tensor of another framework. A storage in
declared state arrives on the host and *waits* there, since the function has yet to choose a device.
"""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from dpm._base import frameworks, tensors
from dpm._base.frameworks import TORCH
from numpy.typing import NDArray

_AWAITED = "_dpm_device_type"  # an attribute of a storage that waits


def is_waiting(value: Any) -> bool:
    return tensors.is_storage(value) and hasattr(value, _AWAITED)


def is_resident(value: Any) -> bool:
    if tensors.is_storage(value):
        return value.device.type not in ("cpu", "meta") or is_waiting(value)
    return tensors.framework_of(value) not in (None, TORCH)


def _as_tensor(resident: Any) -> Any:
    if not tensors.is_storage(resident):
        return resident
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device=resident.device).set_(resident)


def _home_of(resident: Any) -> tuple[frameworks.Framework, str]:
    if tensors.is_storage(resident):
        return TORCH, getattr(resident, _AWAITED, resident.device.type)
    framework: Any = frameworks.of(resident)
    return framework, framework.device_type(resident)


def find_views(residents: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Give pairs of tensors that may share memory. Those of PyTorch would have one storage."""
    located = ((it, tensors.Extent.of(it)) for it in residents)
    pairs = itertools.combinations([pair for pair in located if pair[1]], 2)
    return ((a, b) for (a, x), (b, y) in pairs if a is not b and x and y and x.overlaps(y))


def new_storage(items: NDArray[Any], device_type: str, waits: bool) -> Any:
    items = np.require(items, requirements="W")
    storage = TORCH.make(items, "cpu" if waits else device_type).untyped_storage()
    if waits:
        setattr(storage, _AWAITED, device_type)
    return storage


def new_tensor(items: NDArray[Any], framework: str, device_type: str) -> Any:
    return frameworks.named(framework).make(np.require(items, requirements="W"), device_type)


def reduce(resident: Any, waits: bool) -> Any:
    """The pickle names no device's index, so it is the same on all members."""
    if getattr(resident, "weak_type", False):  # which only JAX's own pickle can restore
        return NotImplemented
    framework, device_type = _home_of(resident)
    items = tensors.download(_as_tensor(resident))
    if framework is TORCH:
        return new_storage, (items, device_type, waits)
    return new_tensor, (items, framework.name, device_type)


def copy(resident: Any, device: Any = None) -> Any:
    """Without a device, the copy is where the original is."""
    (framework, device_type), tensor = _home_of(resident), _as_tensor(resident)
    if not is_waiting(resident):
        made = framework.copy(tensor, device or tensor.device)
    elif device:
        made = TORCH.make(tensors.download(tensor), device)
    else:
        return new_storage(tensors.download(tensor).copy(), device_type, waits=True)
    return made.untyped_storage() if framework is TORCH else made


def remember(tensor: Any) -> Callable[[], None] | None:
    """If it is a tensor that can be written, return what gives it its present values again."""
    framework = tensors.framework_of(tensor) if frameworks.may_have_views(type(tensor)) else None
    if not framework or (framework is TORCH and not TORCH.is_dense(tensor)):
        return None
    plain = framework.plain(tensor)
    items = tensors.download(plain)

    def restore() -> None:
        if tensors.download(plain).tobytes() != items.tobytes():  # a broadcast one cannot be filled
            frameworks.fill(framework, plain, items)

    return restore


def choose(residents: Sequence[Any], models: Sequence[Any]) -> dict[int, Any]:
    """Give by id the device for each resident, from the ``models`` of its framework and type.

    That is its counterpart's if there are as many, or else the first's, or else the current one.
    """
    chosen: dict[int, Any] = {}
    for home in dict.fromkeys(map(_home_of, residents)):
        own = [it for it in residents if _home_of(it) == home]
        devices = [it.device for it in models if _home_of(it) == home and not is_waiting(it)]
        if len(devices) != len(own):
            first = devices[0] if devices else home[0].make(np.empty(0, np.uint8), home[1]).device
            devices = [first] * len(own)
        chosen |= dict(zip(map(id, own), devices, strict=True))
    return chosen
