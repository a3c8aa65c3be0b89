"""Blocks that live in the caller's memory: in a NumPy array, or in a tensor on any device."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from dpm._base import frameworks, tensors
from dpm._base.errors import refusal
from dpm._base.frameworks import TORCH, Framework
from dpm._data import casts
from dpm._data.kinds.array.block import Block
from dpm._data.kinds.array.spec import Spec
from dpm._data.kinds.array.split import Split
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

_IMMUTABLE = (
    "cannot be written, as JAX's arrays cannot. Declare the array without buffer=, make your own "
    "from its .local at each entry, and have world.before_save assign that to .local"
)


class TensorBlock(Block):
    """``padded`` is NumPy's view of the tensor."""

    __slots__ = ("framework", "tensor")

    def __init__(self, spec: Spec, split: Split, padded: NDArray[Any], tensor: Any) -> None:
        super().__init__(spec, split, padded)
        self.framework: Framework = frameworks.of(tensor)  # type: ignore[assignment]
        self.tensor = self.framework.plain(tensor)
        self.local = self.tensor[split.inner] if split.has_halo else self.tensor

    @property
    def with_ghosts(self) -> Any:
        return self.tensor

    def show(self, items: NDArray[Any]) -> Any:
        return self.framework.on_host(items)

    def assign(self, name: str, values: Any, with_ghosts: bool = False) -> None:
        index = ... if with_ghosts else self.split.inner
        framework, dtype = self.framework, self.spec.dtype
        is_alike = frameworks.of(values) is framework and values.dtype == self.tensor.dtype
        if is_alike and self.is_on_device and values.device == self.tensor.device:
            self.tensor[index] = framework.copy(
                framework.plain(values), values.device
            )  # may overlap
        elif is_alike or not dtype.names:
            with self.writing(index) as items:
                casts.copy_into(items, tensors.download(values) if is_alike else values, name)
        else:
            problem = f"array {name!r} has the dtype {self.tensor.dtype}, which NumPy lacks"
            raise refusal(TypeError(f"{problem}; give it a tensor of that dtype"))

    @contextlib.contextmanager
    def writing(self, index: Any) -> Iterator[NDArray[Any]]:
        """Give an array of which all is to be written, for the whole or for the inner part."""
        yield self.padded[index]


class DeviceBlock(TensorBlock):
    """``padded`` has only the shape: all its items are one."""

    __slots__ = ()
    is_on_device = True

    def __init__(self, spec: Spec, split: Split, tensor: Any) -> None:
        shape = split.padded_shape
        outline = as_strided(np.zeros(1, spec.dtype), shape, (0,) * len(shape))
        super().__init__(spec, split, outline, tensor)

    def on_host(self) -> Block:
        return Block(self.spec, self.split, tensors.download(self.tensor))

    copy = on_host

    def read(self, index: Any) -> NDArray[Any]:
        return tensors.download(self.tensor[index])

    def write(self, items: NDArray[Any], at: Sequence[int] = ()) -> None:
        frameworks.fill(self.framework, self.tensor, items, at)

    @contextlib.contextmanager
    def writing(self, index: Any) -> Iterator[NDArray[Any]]:
        yield (items := np.empty(self.padded[index].shape, self.spec.dtype))
        self.write(items, () if index is ... else [side.start for side in index])


def find_dtype(name: str, given: Any, buffer: Any) -> Any:
    """Return NumPy's dtype for the one that was given, or else for the buffer's."""
    if type(given).__module__ == "torch":
        return TORCH.translate(given)
    framework = frameworks.of(buffer)
    if not framework or not (given is None or given is getattr(buffer, "dtype", None)):
        return buffer.dtype if given is None and isinstance(buffer, np.ndarray) else given
    try:
        return framework.dtype(buffer)
    except (BufferError, RuntimeError, TypeError, AttributeError) as error:
        raise TypeError(
            f"the buffer of array {name!r} cannot be copied to NumPy by slices and DLPack "
            f"({error}). If NumPy lacks its dtype, pass a view of it as integers"
        ) from None


def _find_problem(spec: Spec, split: Split, shape: Any, dtype: Any, strides: Any) -> str | None:
    if shape != split.padded_shape:
        ghosts = " with its halo" * split.has_halo
        return f"has shape {shape}, but the block{ghosts} has shape {split.padded_shape}"
    if dtype != spec.dtype:
        return f"has the dtype {dtype}, but the array has {spec.dtype}"
    if all(shape) and any(n > 1 and step == 0 for n, step in zip(shape, strides, strict=False)):
        return "is broadcast, so its items share memory"
    return None


def _in_tensor(what: str, spec: Spec, split: Split, framework: Framework, tensor: Any) -> Block:
    if framework is TORCH and not TORCH.is_dense(tensor):
        raise refusal(TypeError(f"{what} must be dense, and not quantized or lazily conjugated"))
    view, nothing = framework.view(tensor), (slice(0),) * len(tensor.shape)
    if is_hidden := view is None or not view.flags.writeable:
        try:
            framework.plain(tensor)[nothing] = framework.plain(tensor)[nothing]
        except (TypeError, ValueError, RuntimeError):
            raise refusal(TypeError(f"{what} {_IMMUTABLE}")) from None
    shape = tuple(tensor.shape)
    if split.is_empty and not all(shape) and shape != split.padded_shape and framework.name:
        tensor = framework.make(np.zeros(split.padded_shape, spec.dtype), tensor.device)
        return _in_tensor(what, spec, split, framework, tensor)
    strides = (framework.locate(tensor) or [()])[-1] if view is None else view.strides
    if problem := _find_problem(spec, split, shape, framework.dtype(tensor), strides):
        raise refusal(ValueError(f"{what} {problem}"))
    if view is None or is_hidden:
        return DeviceBlock(spec, split, tensor)
    return TensorBlock(spec, split, view, tensor)


def in_buffer(name: str, spec: Spec, split: Split, buffer: Any) -> Block:
    """Return a block that lives in the caller's array."""
    what = f"the buffer of array {name!r} on rank {split.rank}"
    if framework := frameworks.of(buffer):
        if framework.name or (view := framework.view(buffer)) is None:
            return _in_tensor(what, spec, split, framework, buffer)
        buffer = view
    if not isinstance(buffer, np.ndarray) or isinstance(buffer, np.ma.MaskedArray):
        remedy = "np.asarray gives a view of most objects that hold numbers"
        raise refusal(TypeError(f"{what} must be an array, not {type(buffer).__name__}; {remedy}"))
    if split.is_empty and buffer.size == 0:
        return Block(spec, split)
    problem = None if buffer.flags.writeable else "is read-only"
    if problem := problem or _find_problem(spec, split, buffer.shape, buffer.dtype, buffer.strides):
        raise refusal(ValueError(f"{what} {problem}"))
    return Block(spec, split, np.asarray(buffer))
