"""``world.array``: a NumPy array of which each member holds one box."""

from dpm._data.kinds.array.blocks import Blocks

KIND = Blocks
