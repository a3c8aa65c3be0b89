"""Programs as scientists write them, each as `plain(comm)` in mpi4py and as `ported(world)`."""
