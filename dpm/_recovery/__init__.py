"""``dpm run --recover``: a process's side, with snapshots in memory and repair in place."""
