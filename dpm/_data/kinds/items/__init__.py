"""``world.items``: data that a library scatters over the members by global id."""

from typing import Any

from dpm._data.kind import Kind


class Items(Kind[Any]):
    noun, is_split, is_lent = "items", True, True


KIND = Items
