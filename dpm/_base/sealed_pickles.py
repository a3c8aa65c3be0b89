"""Pickles that hold a key or the environment, for MPI to carry."""

import pickle
from typing import Any

from dpm._base import private_folder, sealing
from dpm._base.errors import SpawnError


def pack(value: Any, may_leave_host: bool) -> bytes:
    pickled = pickle.dumps(value)
    try:
        return sealing.seal(pickled, private_folder.key_file()) if may_leave_host else pickled
    except sealing.SealError as error:
        raise SpawnError(str(error)) from None


def unpack(packed: bytes) -> Any:
    try:
        return pickle.loads(packed if packed.startswith(pickle.PROTO) else sealing.unseal(packed))
    except sealing.SealError as error:
        raise SpawnError(str(error)) from None
