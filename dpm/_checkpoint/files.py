"""A checkpoint's files: written with a checksum and synced, and checked before they are read."""

from __future__ import annotations

import json
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import UsageError

FORMAT, VERSION, MANIFEST = "dpm-checkpoint", 1, "manifest.json"
_CHUNK_BYTES = 1 << 23

Manifest = dict[str, Any]
Sums = dict[str, int]  # a file's "bytes" and "crc32"


class Damaged(Exception):
    pass


class _SummingFile:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.size = self.checksum = 0

    def write(self, data: Any) -> None:
        rest = memoryview(data)
        while rest:
            written = os.write(self._descriptor, rest[:_CHUNK_BYTES])
            if written == _CHUNK_BYTES:  # sets the disk going, while the sum is computed
                os.posix_fadvise(self._descriptor, self.size, written, os.POSIX_FADV_DONTNEED)
            self.checksum = zlib.crc32(rest[:written], self.checksum)
            self.size += written
            rest = rest[written:]


def write(path: Path, content: bytes | NDArray[Any]) -> Sums:
    """Write bytes as they are, or an array as a .npy file."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        file: Any = _SummingFile(descriptor)
        npy: Any = np.lib.format
        if isinstance(content, bytes):
            file.write(content)
        elif content.flags.c_contiguous and content.size and content.dtype.names is None:
            npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(content))
            file.write(content.reshape(-1).view(np.uint8))  # NumPy's writer would copy it
        else:
            npy.write_array(file, content, allow_pickle=False)
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    return {"bytes": file.size, "crc32": file.checksum}


def verify(path: Path, sums: Sums) -> None:
    size = checksum = 0
    try:
        with path.open("rb", buffering=0) as file:
            while chunk := file.read(_CHUNK_BYTES):
                size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
    except OSError as error:
        raise Damaged(f"{path.name} cannot be read ({error.strerror})") from None
    if size != sums["bytes"]:
        raise Damaged(f"{path.name} has {size:,} bytes, not {sums['bytes']:,}")
    if checksum != sums["crc32"]:
        raise Damaged(f"{path.name} does not match its checksum")


def _checksum(manifest: Manifest) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())


def write_manifest(folder: Path, content: Manifest) -> None:
    manifest = {"format": FORMAT, "version": VERSION, **content}
    text = json.dumps(manifest | {"crc32": _checksum(manifest)}, indent=1)
    write(folder / MANIFEST, f"{text}\n".encode())


def read_manifest(folder: Path) -> Manifest:
    try:
        manifest: Manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest.pop("crc32") != _checksum(manifest):
            raise Damaged(f"{MANIFEST} does not match its checksum")
        kind, version = manifest["format"], manifest["version"]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise Damaged(f"{MANIFEST} cannot be read ({type(error).__name__}: {error})") from None
    if (kind, version) != (FORMAT, VERSION):
        raise UsageError(
            f"{folder} has version {version} of the format {kind!r}, but this dpm reads {FORMAT!r} "
            f"up to version {VERSION}. Upgrade dpm, or choose another directory"
        )
    return manifest
