"""What dpm needs of each framework of tensors. It imports none that the program has not used."""

import contextlib
import functools
import importlib
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# An address space, the address of a tensor's first item there, and its strides in bytes.
Location = tuple[Any, int, tuple[int, ...]]
_ON_HOST = 1, 3, 11  # DLPack's codes for plain memory, and for that pinned by CUDA and ROCm


class Framework:
    """Any that has DLPack and the array API. ``name`` is that of its namespace, if it has one."""

    def __init__(self, name: str) -> None:
        self.name = name

    @functools.cached_property
    def module(self) -> Any:
        return importlib.import_module(self.name)

    def plain(self, tensor: Any) -> Any:
        """Return a tensor over the same memory, which may be written without a record of that."""
        return tensor

    def view(self, tensor: Any) -> NDArray[Any] | None:
        """Return None unless its items are in host memory."""
        if tensor.__dlpack_device__()[0] in _ON_HOST:
            with contextlib.suppress(BufferError, RuntimeError):  # as for a dtype that NumPy lacks
                return np.from_dlpack(tensor)
        return None

    def dtype(self, tensor: Any) -> np.dtype[Any]:
        """Return that of its items on the host."""
        if isinstance(getattr(tensor, "dtype", None), np.dtype):
            return tensor.dtype  # type: ignore[no-any-return]
        view = self.view(tensor)
        if view is None:
            view = self.read(tensor[(slice(0),) * len(tensor.shape)], None)
        return view.dtype

    def locate(self, tensor: Any) -> Location | None:
        if not (face := getattr(tensor, "__cuda_array_interface__", None)):
            return None
        shape, item = face["shape"], np.dtype(face["typestr"]).itemsize
        dense = tuple(item * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return "cuda", face["data"][0], face.get("strides") or dense

    def make_window(self, nbytes: int) -> Any:
        """Return pinned memory for ``read`` and ``write``, if the framework offers that."""

    def read(self, tensor: Any, window: Any) -> NDArray[Any]:
        """Return its items, which may lie in the window."""
        return np.from_dlpack(tensor, device="cpu")

    def write(self, tensor: Any, index: Any, items: NDArray[Any], window: Any) -> None:
        tensor[index] = self.make(items, tensor.device) if self.name else items

    def device_type(self, tensor: Any) -> str:
        """Return what ``make`` takes for the current device of that tensor's type, or else ''."""
        return ""

    def make(self, items: NDArray[Any], device: Any) -> Any:
        """Return a tensor that may take over the items' memory."""
        return self.module.asarray(items, **{"device": device} if device else {})

    def copy(self, tensor: Any, device: Any) -> Any:
        return self.module.asarray(tensor, device=device, copy=True)

    def on_host(self, items: NDArray[Any]) -> Any:
        """Return the items in the form in which the framework's users have data on the host."""
        return items


class _Jax(Framework):
    def view(self, tensor: Any) -> None:
        """Its arrays never change, and it reuses their addresses. So none counts as memory."""

    def locate(self, tensor: Any) -> None:
        pass

    def read(self, tensor: Any, window: Any) -> NDArray[Any]:
        return np.asarray(tensor)

    def make(self, items: NDArray[Any], device: Any) -> Any:
        jax = importlib.import_module("jax")
        if jax.dtypes.canonicalize_dtype(items.dtype) != items.dtype:
            raise ValueError(
                f"JAX would cut a declared array of {items.dtype} to 32 bits in this process. "
                "Set jax_enable_x64 at the top of the script"
            )
        return jax.device_put(items, device or None)

    def copy(self, tensor: Any, device: Any) -> Any:
        is_staying = device == tensor.device  # and so stays uncommitted, if it is
        return tensor.copy() if is_staying else sys.modules["jax"].device_put(tensor, device)


class _CuPy(Framework):
    def make_window(self, nbytes: int) -> Any:
        return importlib.import_module("cupyx").empty_pinned(nbytes, np.uint8)

    def read(self, tensor: Any, window: Any) -> NDArray[Any]:
        stage = np.ndarray(tensor.shape, tensor.dtype, window)
        with tensor.device:
            self.module.asnumpy(tensor.ravel(), out=stage.reshape(-1))
        return stage

    def write(self, tensor: Any, index: Any, items: NDArray[Any], window: Any) -> None:
        (stage := np.ndarray(items.shape, items.dtype, window))[...] = items
        with tensor.device:
            tensor[index] = self.module.asarray(stage)
            self.module.cuda.get_current_stream().synchronize()  # before the window is used again

    def make(self, items: NDArray[Any], device: Any) -> Any:
        with device or contextlib.nullcontext():
            made = self.module.empty(items.shape, items.dtype)
        return fill(self, made, items)

    def copy(self, tensor: Any, device: Any) -> Any:
        with device:
            return tensor.copy("K")


class _Torch(Framework):
    """A dtype that NumPy lacks is a record on the host, with one field of that name."""

    def plain(self, tensor: Any) -> Any:
        return tensor.detach()

    def is_dense(self, tensor: Any) -> bool:
        """Whether its memory holds its values as they are."""
        is_coded = tensor.is_quantized or tensor.is_conj() or tensor.is_neg() or tensor.is_meta
        return tensor.layout is self.module.strided and not (is_coded or tensor.is_nested)

    def view(self, tensor: Any) -> NDArray[Any] | None:
        if not (tensor.is_cpu and self.is_dense(tensor)):
            return None
        dtype, plain = self.dtype(tensor), tensor.detach()
        if dtype.names:
            plain = plain.view(getattr(self.module, f"int{8 * dtype.itemsize}"))
        try:
            return np.asarray(plain.numpy().view(dtype))
        except RuntimeError:  # a subclass that holds its items in a way of its own
            return None

    def dtype(self, tensor: Any) -> np.dtype[Any]:
        return self.translate(tensor.dtype)

    @functools.cache  # noqa: B019
    def translate(self, dtype: Any) -> np.dtype[Any]:
        try:
            return np.asarray(self.module.empty(0, dtype=dtype, device="cpu").numpy()).dtype
        except TypeError:
            return np.dtype([(str(dtype).removeprefix("torch."), f"u{dtype.itemsize}")])

    def locate(self, tensor: Any) -> Location | None:
        if not (self.is_dense(tensor) and (address := tensor.data_ptr())):
            return None
        return tensor.device, address, tuple(it * tensor.itemsize for it in tensor.stride())

    def make_window(self, nbytes: int) -> Any:
        make = functools.partial(self.module.empty, nbytes, dtype=self.module.uint8, device="cpu")
        try:
            return make(pin_memory=True)
        except RuntimeError:  # not every device has pinned memory
            return make()

    def _stage(self, tensor: Any, window: Any) -> Any:
        return window[: tensor.numel() * tensor.itemsize].view(tensor.dtype).view(tensor.shape)

    def read(self, tensor: Any, window: Any) -> NDArray[Any]:
        return self.view(self._stage(tensor, window).copy_(tensor))  # type: ignore[return-value]

    def write(self, tensor: Any, index: Any, items: NDArray[Any], window: Any) -> None:
        stage = self._stage(part := tensor[index], window)
        self.view(stage)[...] = items  # type: ignore[index]
        part.copy_(stage)

    def device_type(self, tensor: Any) -> str:
        return str(tensor.device.type)

    def on_host(self, items: NDArray[Any]) -> Any:
        if not (names := items.dtype.names):
            return self.module.from_numpy(items)
        bits = self.module.from_numpy(items.view(f"i{items.itemsize}"))
        return bits.view(getattr(self.module, names[0]))

    def make(self, items: NDArray[Any], device: Any) -> Any:
        on_host = self.on_host(items)
        if str(device) == "cpu":
            return on_host
        return fill(self, self.module.empty(items.shape, dtype=on_host.dtype, device=device), items)

    def copy(self, tensor: Any, device: Any) -> Any:
        return tensor.to(device, copy=True)


TORCH = _Torch("torch")
_KNOWN: dict[str, Framework] = {it.name: it for it in (TORCH, _Jax("jax.numpy"), _CuPy("cupy"))}
_CLASSES = {
    "torch": ("torch", "Tensor"),
    "jax.numpy": ("jax", "Array"),
    "cupy": ("cupy", "ndarray"),
}


def named(name: str) -> Framework:
    return _KNOWN.get(name) or _KNOWN.setdefault(name, Framework(name))


def is_any_in_use() -> bool:
    return any(module in sys.modules for module, _ in _CLASSES.values())


def may_have_views(kind: type) -> bool:
    """Whether it is a class of tensors that can share memory and be written, as JAX's cannot."""
    package = str(kind.__module__).partition(".")[0]
    if issubclass(kind, (np.ndarray, np.generic)) or package in ("jax", "jaxlib"):
        return False
    is_standard = hasattr(kind, "__dlpack__") and hasattr(kind, "__array_namespace__")
    classes = (getattr(sys.modules.get(module), name, ()) for module, name in _CLASSES.values())
    return is_standard or issubclass(kind, tuple(classes))


def of(value: Any) -> Framework | None:
    """Return None unless it speaks DLPack, and is not NumPy's."""
    if not hasattr(kind := type(value), "__dlpack__") or issubclass(kind, (np.ndarray, np.generic)):
        return None
    for name, (module, base) in _CLASSES.items():
        if isinstance(value, getattr(sys.modules.get(module), base, ())):
            return _KNOWN[name]
    return named(
        value.__array_namespace__().__name__ if hasattr(kind, "__array_namespace__") else ""
    )


# ---- Copying between a device and the host ----

WINDOW_BYTES = 1 << 23


def _cut(shape: tuple[int, ...], item_bytes: int) -> Iterator[Any]:
    """Give in C order the slices of pieces that each fit in a window."""
    lengths, room = list[int](), max(WINDOW_BYTES // item_bytes, 1)
    for length in reversed(shape):
        lengths.insert(0, max(min(length, room), 1))
        room //= max(length, 1)
    cuts = zip(shape, lengths, strict=True)
    return itertools.product(
        *([slice(at, min(at + step, n)) for at in range(0, n, step)] for n, step in cuts)
    )


def pieces(framework: Framework, tensor: Any) -> Iterator[tuple[Any, NDArray[Any]]]:
    """Give an index and the items there, which are valid until the next piece is asked for."""
    shape, item_bytes = tuple(tensor.shape), framework.dtype(tensor).itemsize
    window = framework.make_window(min(math.prod(shape) * item_bytes, WINDOW_BYTES))
    tensor = framework.plain(tensor)
    for index in _cut(shape, item_bytes):
        yield index, framework.read(tensor[index], window)


def fill(framework: Framework, tensor: Any, items: NDArray[Any], at: Sequence[int] = ()) -> Any:
    """Write the items into the tensor from that index on, and return it."""
    window = framework.make_window(min(items.nbytes, WINDOW_BYTES))
    for index in _cut(items.shape, items.itemsize):
        starts = zip(index, at or [0] * items.ndim, strict=True)
        there = tuple(slice(it.start + start, it.stop + start) for it, start in starts)
        framework.write(tensor, there, items[(*index, ...)], window)
    return tensor
