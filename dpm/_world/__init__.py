"""What a program sees of its job: the world of one entry, its loops, and ``dpm.Job``."""
