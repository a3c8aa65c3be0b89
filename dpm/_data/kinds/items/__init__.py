"""``world.items``: data that a library scatters over the members by global id."""

from dpm._data.kinds.items.access import Access
from dpm._data.kinds.items.holdings import Holdings, declare

__all__ = ["KIND", "Access", "declare"]
KIND = Holdings
