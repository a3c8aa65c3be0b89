"""Encrypts what must travel by a launcher or by MPI, whose traffic anyone on the network can read.

The user's hosts share one key, which is a file. So that the starter can use it, this module needs
nothing of dpm.
"""

import json
import os
import zlib
from base64 import b64decode, b64encode
from collections.abc import Mapping, MutableMapping

KEY_BYTES = 32
PIECES = "DPM_SEALED_"  # and a number: the variables that hold a sealed environment
_NONCE_BYTES = 12
_PIECE_BYTES = 30_000  # far below what Linux and the launchers allow a variable


class SealError(Exception):
    pass


def _complain(key_file: str, problem: str) -> SealError:
    return SealError(
        f"{os.uname().nodename} cannot open what dpm has encrypted for it, because {key_file} "
        f"{problem} there. Set DPM_DIR to a folder that all hosts share, or copy that file to each "
        "host, with mode 600"
    )


def _read_key(key_file: str) -> bytes:
    try:
        with open(key_file, "rb") as file:
            facts, key = os.fstat(file.fileno()), file.read(KEY_BYTES + 1)
    except OSError as error:
        raise _complain(key_file, f"cannot be read ({error.strerror})") from None
    if facts.st_uid != os.geteuid() or facts.st_mode & 0o077:
        raise _complain(key_file, "is not yours alone")
    if len(key) != KEY_BYTES:
        raise _complain(key_file, f"is not a key of {KEY_BYTES} bytes")
    return key


def seal(data: bytes, key_file: str) -> bytes:
    """The result starts with the path of the key, in clear."""
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    path, nonce = os.fsencode(key_file), os.urandom(_NONCE_BYTES)
    return path + b"\0" + nonce + AESGCM(_read_key(key_file)).encrypt(nonce, data, path)


def unseal(sealed: bytes) -> bytes:
    from cryptography.exceptions import InvalidTag
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    path, _, rest = sealed.partition(b"\0")
    cipher = AESGCM(_read_key(os.fsdecode(path)))
    try:
        return cipher.decrypt(rest[:_NONCE_BYTES], rest[_NONCE_BYTES:], path)
    except InvalidTag:
        raise _complain(os.fsdecode(path), "is another key") from None


def seal_variables(variables: Mapping[str, str], key_file: str) -> dict[str, str]:
    """Return others, which hold these."""
    text = b64encode(seal(zlib.compress(json.dumps(variables).encode()), key_file)).decode()
    starts = range(0, len(text), _PIECE_BYTES)
    return {f"{PIECES}{n}": text[start : start + _PIECE_BYTES] for n, start in enumerate(starts)}


def take_variables(environment: MutableMapping[str, str]) -> dict[str, str]:
    """Take out what ``seal_variables`` has returned, and return what it was given."""
    pieces: list[str] = []
    while piece := environment.pop(f"{PIECES}{len(pieces)}", None):
        pieces.append(piece)
    return dict(json.loads(zlib.decompress(unseal(b64decode("".join(pieces))))) if pieces else {})
