"""A checkpoint's files: written with a checksum and synced, and checked before they are read."""

import ast
import json
import os
import warnings
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from dpm._base.errors import UsageError
from dpm._checkpoint import manifests
from dpm._data.parts import map_array
from numpy.typing import NDArray

FORMAT, VERSION, MANIFEST = "dpm-checkpoint", 2, "manifest.json"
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


def _fits_npy(dtype: np.dtype[Any]) -> bool:
    """Whether a .npy header can give the dtype. It cannot, for one, if fields are out of order."""
    npy: Any = np.lib.format
    try:
        read = npy.descr_to_dtype(ast.literal_eval(repr(npy.dtype_to_descr(dtype))))
    except (ValueError, TypeError, SyntaxError):
        return False
    return bool(read.itemsize == dtype.itemsize and not read.hasobject)


def _write_array(file: Any, array: NDArray[Any]) -> None:
    npy: Any = np.lib.format
    if not _fits_npy(array.dtype):
        array = array.view(f"V{array.itemsize}")
    if array.flags.c_contiguous and array.nbytes and array.dtype.names is None:
        npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(array))
        file.write(array.reshape(-1).view(np.uint8))  # NumPy's writer would copy it
    else:
        npy.write_array(file, array, allow_pickle=False)


def write_content(file: Any, content: bytes | NDArray[Any]) -> None:
    """Write bytes as they are, or an array as a .npy file."""
    if isinstance(content, bytes):
        file.write(content)
        return
    with warnings.catch_warnings():
        # NumPy warns of long headers, and of metadata, which values.pickle keeps.
        warnings.simplefilter("ignore", UserWarning)
        _write_array(file, content)


def write(path: Path, content: bytes | NDArray[Any]) -> Sums:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        write_content(file := _SummingFile(descriptor), content)
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    return {"bytes": file.size, "crc32": file.checksum}


def verify(path: Path, sums: Sums, shape: tuple[Any, ...] | None) -> None:
    """``shape`` is what the manifest says of an array's file."""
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
    if shape is not None:
        try:
            found = map_array(path).shape
        except (OSError, ValueError) as error:
            raise Damaged(f"{path.name} cannot be read ({error})") from None
        if shape not in (found, (*found[:1], ...)):
            raise Damaged(f"{path.name} has the shape {found}, which {MANIFEST} does not give it")


def _checksum(manifest: Manifest) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())


def write_manifest(folder: Path, content: Manifest) -> None:
    manifest = {"format": FORMAT, "version": VERSION, **content}
    text = json.dumps(manifest | {"crc32": _checksum(manifest)})  # indenting is five times slower
    write(folder / MANIFEST, f"{text}\n".encode())


def read_manifest(folder: Path) -> Manifest:
    try:
        manifest: Manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest.pop("crc32") != _checksum(manifest):
            raise Damaged(f"{MANIFEST} does not match its checksum")
        manifests.require(manifest, manifests.HEADING)
        kind, version = manifest["format"], manifest["version"]
        if (kind, version) == (FORMAT, 1):
            manifests.upgrade(manifest)
        if kind == FORMAT and version <= VERSION:
            manifests.check(manifest)
    except Damaged:
        raise
    except Exception as error:  # deep nesting, for one, gives RecursionError
        raise Damaged(f"{MANIFEST} cannot be read ({type(error).__name__}: {error})") from None
    if kind != FORMAT or version > VERSION:
        raise UsageError(
            f"{folder} has version {version} of the format {kind!r}, but this dpm reads {FORMAT!r} "
            f"up to version {VERSION}. Upgrade dpm, or choose another directory"
        )
    return manifest
