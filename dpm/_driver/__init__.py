"""Taking each process through a run, in which it is by turns parked, moving and computing."""
