"""A policy from the flags of ``dpm run``."""

import argparse
from collections.abc import Callable
from typing import Any


def add_to(parser: argparse.ArgumentParser) -> None:
    pass


def read(options: argparse.Namespace) -> Any:
    """Return the policy in a form that JSON can hold, or None."""


def make_policy(described: Any) -> Callable[[Any], int | None]:
    raise NotImplementedError
