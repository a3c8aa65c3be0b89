"""The files that the user's code writes. ``import dpm`` loads this, so it cannot import NumPy."""
