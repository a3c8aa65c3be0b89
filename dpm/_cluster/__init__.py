"""``dpm.Cluster``: its side in the calling process, and its side in the members."""
