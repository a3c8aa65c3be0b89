"""How arrays and tensors are pickled, where their own pickles would lose something.

NumPy's lose the byte order and a subclass's attributes. PyTorch's lose the gradient and the sharing
of a storage, and hold an address and a device's index.
"""

import contextlib
import copyreg
import ctypes
import importlib
import sys
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from dpm._base import devices, tensors
from numpy.typing import NDArray

_PICKLING_METHODS = "__reduce__", "__reduce_ex__", "__setstate__"


class Placement(NamedTuple):
    """Where an array's first item lies in a region, which is an array of bytes or of objects."""

    region: NDArray[Any]
    offset: int


def plain(array: NDArray[Any]) -> NDArray[Any]:
    return np.ndarray.view(array, np.ndarray)


def memory_of(value: Any) -> NDArray[Any] | None:
    """Return a plain view of an array, a record or a storage on the host, valid while it lives."""
    if isinstance(value, np.ndarray):
        return plain(value)
    if isinstance(value, np.void):  # the one scalar that can be a view of its array
        return np.asarray(value)
    if tensors.is_storage(value) and value.device.type == "cpu":
        if not value.nbytes():
            return np.empty(0, np.uint8)
        return np.frombuffer((ctypes.c_char * value.nbytes()).from_address(value.data_ptr()), "B")
    return None


def _has_own_pickle(kind: type) -> bool:
    bases = np.ndarray, np.ma.MaskedArray
    return kind in copyreg.dispatch_table or not any(
        all(getattr(kind, name) is getattr(base, name) for name in _PICKLING_METHODS)
        for base in bases
    )


def _can_pickle(value: Any) -> bool:
    try:
        cloudpickle.dumps(value, 5, lambda buffer: None)
    except Exception:
        return False
    return True


def attributes_of(array: NDArray[Any]) -> dict[str, Any]:
    """A class that pickles itself is trusted to make anew those that cannot be pickled."""
    if isinstance(array, np.memmap):  # its copy is not mapped
        return {}
    found = dict(getattr(array, "__dict__", {}))
    for name in copyreg._slotnames(type(array)):  # type: ignore[attr-defined]
        with contextlib.suppress(AttributeError):
            found[name] = object.__getattribute__(array, name)
    if _has_own_pickle(type(array)):
        return {name: it for name, it in found.items() if _can_pickle(it)}
    return found


def _new_array(kind: Any, *layout: Any) -> Any:
    return np.ndarray.__new__(kind, *layout)


def _new_record(dtype: np.dtype[Any], region: NDArray[Any], offset: int) -> Any:
    return np.ndarray((), dtype, region, offset)[()]


def _fill_array(array: Any, state: tuple[Any, Any, dict[str, Any]]) -> None:
    items, own_state, attributes = state
    if items is not None:
        plain(array)[...] = items
    if own_state is not None:
        array.__setstate__(own_state)
    for name, value in attributes.items():
        if name in copyreg._slotnames(type(array)):  # type: ignore[attr-defined]
            object.__setattr__(array, name, value)
        else:
            vars(array)[name] = value


def _new_storage(
    memory: NDArray[Any], device: str | None, start: int = 0, n: int | None = None
) -> Any:
    """Without a device, the storage lives in that memory."""
    torch, memory = importlib.import_module("torch"), memory[start:][:n]
    tensor = torch.from_numpy(memory) if memory.size else torch.empty(0, dtype=torch.uint8)
    return (tensor.to(device, copy=True) if device else tensor).untyped_storage()


def _typed_storage(storage: Any, dtype: Any) -> Any:
    return sys.modules["torch"].TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _set_gradient(tensor: Any, gradient: Any) -> None:
    tensor.grad = gradient


def _reduce_array(array: NDArray[Any], placement: Placement | None) -> Any:
    kind, layout = type(array), (array.shape, array.dtype)
    if placement:
        state = None, None, attributes_of(array)
        return (
            _new_array,
            (kind, *layout, *placement, array.strides),
            state,
            None,
            None,
            _fill_array,
        )
    if kind is np.ndarray:
        # A record has the order "|", and its fields keep their own.
        if array.dtype.byteorder not in "<>" or array.dtype.isnative:
            return array.__reduce_ex__(5)
        return np.ndarray.view, (array.view(array.dtype.newbyteorder()), array.dtype)
    if array is np.ma.masked:
        return NotImplemented
    if not _has_own_pickle(kind):
        arguments = kind, *layout, None, 0, None, "F" if array.flags.fnc else "C"
        filling = plain(array), None, attributes_of(array)
        return _new_array, arguments, filling, None, None, _fill_array
    registered = copyreg.dispatch_table.get(kind)
    own: Any = registered(array) if registered else array.__reduce_ex__(5)
    if isinstance(own, str) or len(own) > 3:
        return own
    own_state = own[2] if len(own) == 3 else None
    return *own[:2], (None, own_state, attributes_of(array)), None, None, _fill_array


def reduce(value: Any, placement: Placement | None = None, waits: bool = False) -> Any:
    """Serve as a ``reducer_override``. With a placement, the copy is a view of that region.

    With ``waits``, what is on a device comes back as ``devices`` has it for declared state.
    """
    if isinstance(value, np.ndarray):
        return _reduce_array(value, placement)
    if isinstance(value, np.void) and placement:
        return _new_record, (value.dtype, *placement)
    if devices.is_resident(value):
        return devices.reduce(value, waits)
    if not (torch := sys.modules.get("torch")):
        return NotImplemented
    if type(value) is torch.TypedStorage and value._untyped_storage.device.type != "meta":
        return _typed_storage, (value._untyped_storage, value.dtype)
    if tensors.is_storage(value) and placement:
        return _new_storage, (placement.region, None, placement.offset, value.nbytes())
    if tensors.is_storage(value) and value.device.type == "cpu":
        return _new_storage, (memory_of(value), "cpu")
    if tensors.is_tensor(value) and value.is_leaf and value.grad is not None:
        own = value.__reduce_ex__(5)
        return (*own, value.grad, None, None, _set_gradient) if len(own) == 2 else own
    return NotImplemented
