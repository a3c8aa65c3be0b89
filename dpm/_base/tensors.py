"""Reading a PyTorch tensor's values, since its pickle holds its address and cannot be compared."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_array(tensor: Any) -> NDArray[Any]:
    """Return its values, without a copy if it is dense and in host memory."""
    plain = tensor.detach().cpu()
    plain = plain.dequantize() if plain.is_quantized else plain.to_dense()
    try:
        array = plain.resolve_conj().resolve_neg().numpy()
    except TypeError:  # NumPy lacks the dtype, as it does bfloat16
        array = plain.float().numpy()
    return np.asarray(array)


def is_storage(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "UntypedStorage", ()))
