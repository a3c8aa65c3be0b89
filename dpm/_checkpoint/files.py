"""A checkpoint's files: written with a checksum and synced, and checked before they are read."""

import ast
import contextlib
import errno
import json
import os
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from dpm._base.errors import UsageError
from dpm._checkpoint import manifests
from dpm._data.parts import as_bytes, map_array
from numpy.typing import NDArray

FORMAT, VERSION, MANIFEST = "dpm-checkpoint", 2, "manifest.json"
_CHUNK_BYTES = 1 << 23
_NPY_ALIGNMENT = 64

Manifest = dict[str, Any]
Sums = dict[str, int]  # a file's "bytes" and "crc32"


class Damaged(Exception):
    pass


class Unreadable(Exception):
    """It says nothing about the file's content."""


def _error_for(name: str, error: OSError) -> Exception:
    is_lost = error.errno in (errno.ENOENT, errno.EISDIR)
    return (Damaged if is_lost else Unreadable)(f"{name} cannot be read ({error.strerror})")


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


def _without_metadata(descr: Any) -> Any:
    """Take the metadata, which values.pickle keeps, out of a dtype's ``descr``."""
    if isinstance(descr, list):
        return [(name, _without_metadata(kind), *shape) for name, kind, *shape in descr]
    if isinstance(descr, tuple):  # a type, and either its metadata or its shape
        kind = _without_metadata(descr[0])
        return kind if isinstance(descr[1], dict) else (kind, descr[1])
    return descr


def _describe_dtype(dtype: np.dtype[Any]) -> Any:
    """Give raw bytes if a .npy header cannot give the dtype, as with fields out of order."""
    npy: Any = np.lib.format
    with contextlib.suppress(ValueError, TypeError, SyntaxError):
        descr = dtype.str if dtype.names is None else _without_metadata(dtype.descr)
        read = npy.descr_to_dtype(ast.literal_eval(repr(descr)))
        if read.itemsize == dtype.itemsize and not read.hasobject:
            return descr
    return f"|V{dtype.itemsize}"


def _npy_header(array: NDArray[Any]) -> bytes:
    """Use the oldest version of the format that can hold it."""
    facts = {"descr": _describe_dtype(array.dtype), "fortran_order": False, "shape": array.shape}
    text = repr(facts).encode()
    version, length_form = 1, "<H"
    if not text.isascii():
        version, length_form = 3, "<I"
    elif len(text) + _NPY_ALIGNMENT >= 1 << 16:
        version, length_form = 2, "<I"
    magic = b"\x93NUMPY" + bytes([version, 0])
    unpadded = len(magic) + struct.calcsize(length_form) + len(text) + 1
    text += b" " * (-unpadded % _NPY_ALIGNMENT) + b"\n"
    return magic + struct.pack(length_form, len(text)) + text


def _write_in_c_order(file: Any, items: NDArray[Any]) -> None:
    """Copy only what is strided, and at most a chunk of it at a time."""
    if items.flags.c_contiguous or items.nbytes <= _CHUNK_BYTES:
        file.write(np.ascontiguousarray(items).reshape(-1).view(np.uint8))
    elif len(items) == 1:
        _write_in_c_order(file, items[0])
    else:
        rows = max(_CHUNK_BYTES * len(items) // items.nbytes, 1)
        for start in range(0, len(items), rows):
            _write_in_c_order(file, items[start : start + rows])


def write_content(file: Any, content: bytes | NDArray[Any]) -> None:
    """Write bytes as they are, or an array as a .npy file.

    NumPy's own writer warns of long headers and of metadata. Only the warning filters could stop
    that, and they belong to the program, whose threads run meanwhile.
    """
    if isinstance(content, bytes):
        file.write(content)
        return
    file.write(_npy_header(content))
    if content.nbytes:
        _write_in_c_order(file, as_bytes(content))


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
        raise _error_for(path.name, error) from None
    if size != sums["bytes"]:
        raise Damaged(f"{path.name} has {size:,} bytes, not {sums['bytes']:,}")
    if checksum != sums["crc32"]:
        raise Damaged(f"{path.name} does not match its checksum")
    if shape is not None:
        try:
            found = map_array(path).shape
        except OSError as error:
            raise _error_for(path.name, error) from None
        except ValueError as error:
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
    except (Damaged, MemoryError):
        raise
    except OSError as error:
        raise _error_for(MANIFEST, error) from None
    except Exception as error:  # deep nesting, for one, gives RecursionError
        raise Damaged(f"{MANIFEST} cannot be read ({type(error).__name__}: {error})") from None
    if kind != FORMAT or version > VERSION:
        raise UsageError(
            f"{folder} has version {version} of the format {kind!r}, but this dpm reads {FORMAT!r} "
            f"up to version {VERSION}. Upgrade dpm, or choose another directory"
        )
    return manifest
