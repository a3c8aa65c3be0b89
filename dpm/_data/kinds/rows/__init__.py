"""``world.rows``: rows or items of varying number."""

from dpm._data.kinds.rows.shares import Shares

KIND = Shares
