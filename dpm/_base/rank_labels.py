"""``dpm run --label``: a rank in front of each line that Python writes.

A launcher's own labels would show the rank at the launch, which a resize changes.
"""

import functools
import os
import re
import sys
from typing import Any

from dpm._base import current

_PIECE = re.compile(r"[^\r\n]+[\r\n]?|[\r\n]")  # a progress bar starts its line again with \r


def _label() -> str:
    launched = os.environ.get("PMIX_RANK") or os.environ.get("PMI_RANK", "0")
    return f"[{current.world.rank if current.world else launched}] "


def _add_to(stream: Any) -> None:
    write, is_at_start = stream.write, True

    def write_labelled(text: str) -> int:
        nonlocal is_at_start
        pieces: list[str] = []
        for piece in _PIECE.findall(text):
            pieces += _label() * (is_at_start and piece != "\r"), piece
            is_at_start = piece[-1] in "\r\n"
        write("".join(pieces))
        return len(text)

    stream.reconfigure(line_buffering=True, write_through=False)  # so that lines stay whole
    stream.write = write_labelled  # on the stream itself, which logging may hold already


@functools.cache
def turn_on() -> None:
    _add_to(sys.__stdout__)
    _add_to(sys.__stderr__)
