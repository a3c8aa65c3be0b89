"""``dpm run --recover``: snapshots in memory, repair in place, and relaunching."""
