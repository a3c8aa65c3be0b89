"""A framework whose arrays are on a device. It has DLPack, and a part of the array API."""

import sys

import numpy as np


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
