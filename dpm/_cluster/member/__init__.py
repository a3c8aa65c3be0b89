"""The side of a cluster that is in each of its MPI processes."""
