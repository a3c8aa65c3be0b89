"""Importing this gives PyTorch the device of far_device.cpp, and is that device's module."""

import contextlib
import ctypes
import os
import sys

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
