"""The random generators that are the whole process's."""

import ctypes
import functools
import random
import sys
from typing import Any

import numpy.random
from dpm._fingerprint import digests

_TWISTER_BYTES = 625 * 4  # a Mersenne Twister's words, and its place in them
_PYTHONS = (ctypes.c_char * _TWISTER_BYTES).from_address(
    id(random.getstate.__self__) + object.__basicsize__  # type: ignore[attr-defined]
)


@functools.lru_cache(maxsize=1)
def _memory_of(bits: Any) -> Any:
    return (ctypes.c_char * _TWISTER_BYTES).from_address(bits.ctypes.state_address)


def list_torch_modules() -> list[Any]:
    """Return those with a ``get_rng_state``: the host's, and the GPU's if that is in use."""
    host, gpu = sys.modules.get("torch.random"), sys.modules.get("torch.cuda")
    return [it for it in (host, gpu and gpu.is_initialized() and gpu) if it]


def states() -> dict[str, int]:
    """Return a digest of each. Their memory is read in place, since `get_state` takes 50 µs."""
    bits = numpy.random.random.__self__._bit_generator  # type: ignore[attr-defined]
    is_twister = type(bits) is numpy.random.MT19937
    found = {
        "np.random": digests.of_bytes(
            _memory_of(bits) if is_twister else ascii(bits.state).encode()
        ),
        "random": digests.of_bytes(_PYTHONS),
    }
    if modules := list_torch_modules():
        found["torch.random"] = hash(
            tuple(digests.of_array(it.get_rng_state().numpy()) for it in modules)
        )
    return found
