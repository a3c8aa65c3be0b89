"""Describes a built-in policy for the supervisor, from the flags of ``dpm run``."""

import argparse
import re
import time
from typing import Any

_NUMBER = r"\d{1,9}(?:\.\d*)?|\.\d+"
_UNITS = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
}
_Span = tuple[int, int, int]  # the first size, the last, and the stride


def _read_efficiency(text: str) -> float:
    found = re.fullmatch(rf"({_NUMBER}) ?(%?)", text.strip().replace(",", "."))
    number = float(found[1]) if found else 0.0
    # 70 can only be a percentage, but 1.5 or 7 is more likely a slip.
    fraction = number / 100 if found and (found[2] or number >= 10) else number
    if not 0 < fraction <= 1:
        raise argparse.ArgumentTypeError(
            f"must be a fraction above 0 and up to 1, such as 0.7 or 70%, not {text!r}"
        )
    return fraction


def read_duration(text: str) -> float:
    plain, seconds = text.strip().lower(), 0.0
    part = rf"({_NUMBER}) *([a-z]+)[ ,]*"
    with_days = re.fullmatch(r"(\d{1,4})-(\d{1,6})(?::([0-5]?\d)(?::([0-5]?\d))?)?", plain)
    if found := with_days or re.fullmatch(r"()(\d{1,6}):([0-5]?\d):([0-5]?\d)", plain):  # Slurm's
        days, hours, minutes, seconds = (int(each or 0) for each in found.groups())
        seconds += 60 * (minutes + 60 * (hours + 24 * days))
    elif re.fullmatch(f"(?:{part})+", plain):
        parts = re.findall(part, plain)
        if all(unit in _UNITS for _, unit in parts):
            seconds = sum(float(number) * _UNITS[unit] for number, unit in parts)
    elif re.fullmatch(_NUMBER, plain) and float(plain):  # minutes to Slurm, and seconds to Python
        raise argparse.ArgumentTypeError(f"{plain} needs a unit: {plain}s, {plain}m or {plain}h")
    elif found := re.fullmatch(r"(\d+):(\d\d)", plain):
        first, second = found.groups()
        raise argparse.ArgumentTypeError(
            f"{plain} can be read in two ways: write {first}h{second}m or {first}m{second}s"
        )
    if not seconds:
        raise argparse.ArgumentTypeError(
            f"must be a length of time, such as 90s, 45m, 2h, 02:00:00 or 1-12:00, not {text!r}"
        )
    return seconds


def _refuse_thousands(text: str) -> None:
    """A comma before three digits is taken for a list's only where it plainly is one."""
    for found in re.finditer(r"(?<!\d)(?=(\d{1,3}),(\d{3})(?!\d))", text):
        high, low = found.groups()
        whole = int(high + low)
        if low[0] == "0" or len(high) == 1 or int(low) <= int(high) or whole.bit_count() == 1:
            raise argparse.ArgumentTypeError(
                f"{high},{low} can be read in two ways: write {whole} for one size, or "
                f"'{high}, {int(low)}' for two"
            )


def _read_sizes(text: str) -> list[_Span]:
    from dpm._policies.sizing import MOST_SIZES

    _refuse_thousands(text)
    plain = re.sub(r"\s*(?:-|\N{EN DASH}|\.\.+|to)\s*", "-", text.strip().strip("[]{}"))
    spans = []
    for part in re.split(r"[,;\s]+", plain.strip(", ")):
        if not (found := re.fullmatch(r"(\d{1,9})(?:-(\d{1,9})(?::(\d{1,9}))?)?", part)):
            raise argparse.ArgumentTypeError(
                f"must be sizes such as 2-64, 2,4,8 or 16-64:16 (every 16th), not {text!r}"
            )
        first, last, stride = int(found[1]), int(found[2] or found[1]), int(found[3] or 1)
        if not (1 <= first <= last <= MOST_SIZES and stride):
            raise argparse.ArgumentTypeError(
                f"{part} must go upwards, from 1 or more to at most {MOST_SIZES}"
            )
        spans.append((first, last, stride))
    return spans


def add_to(parser: argparse.ArgumentParser) -> None:
    either = parser.add_mutually_exclusive_group()
    either.add_argument(
        "--efficiency",
        type=_read_efficiency,
        metavar="0.7",
        help="keep to the largest size whose parallel efficiency is this or more",
    )
    either.add_argument(
        "--deadline",
        type=read_duration,
        metavar="2h",
        help="keep to the smallest size that finishes the loop in this time",
    )
    parser.add_argument(
        "--sizes",
        type=_read_sizes,
        metavar="2-64",
        help="the sizes that those two choose from (default: 1 up to the job's slots)",
    )


def read(options: argparse.Namespace) -> dict[str, Any] | None:
    """Return the policy in a form that JSON can hold, or None."""
    if options.efficiency:
        return {"efficiency": options.efficiency, "sizes": options.sizes}
    if options.deadline:
        return {"deadline": options.deadline, "sizes": options.sizes, "since": time.time()}
    if options.sizes:
        raise ValueError("--sizes needs --efficiency or --deadline, to choose among them")
    return None
