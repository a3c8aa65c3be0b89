"""``dpm.run``: taking each process through a run, and getting newcomers ready for it."""
