"""Devices for machines without a GPU. Importing this gives PyTorch the one in far_device.cpp.

``Remote`` is an array of another framework, which has only DLPack and a part of the array API.
"""

import contextlib
import ctypes
import os
import sys

import numpy as np
import torch

_library = ctypes.CDLL(os.environ["FAR_DEVICE"])
current_device, set_device = _library.far_get, _library.far_set


def count(what):
    return ctypes.c_long.in_dll(ctypes.CDLL(os.environ["FAR_DEVICE"]), f"far_{what}").value


def is_available():
    return True


def device_count():
    return 4


def _is_in_bad_fork():
    return False


def manual_seed_all(seed):
    pass


@contextlib.contextmanager
def device(chosen):
    before = current_device()
    set_device(getattr(chosen, "index", chosen))
    yield
    set_device(before)


torch.utils.rename_privateuse1_backend("far")
torch._register_device_module("far", sys.modules[__name__])


class Remote:
    device = "remote"
    shape = property(lambda self: self._items.shape)
    ndim = property(lambda self: self._items.ndim)
    dtype = property(lambda self: self._items.dtype.name)
    __cuda_array_interface__ = property(lambda self: self._items.__array_interface__)

    def __init__(self, items):
        self._items = items

    def __array_namespace__(self):
        return sys.modules[__name__]

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, dl_device=None, **options):
        if dl_device != (1, 0):
            raise BufferError("its memory is not on the host")
        return np.array(self._items).__dlpack__(**options)

    def __len__(self):
        return len(self._items)

    def __getitem__(self, index):
        return Remote(self._items[index])

    def __setitem__(self, index, other):
        self._items[index] = other._items

    def __add__(self, number):
        return Remote(self._items + number)

    def __iadd__(self, number):
        self._items += number
        return self


def asarray(items, device=None, copy=None):
    return Remote(np.array(items._items if isinstance(items, Remote) else items))
