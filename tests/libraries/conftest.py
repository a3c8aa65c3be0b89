"""These tests need petsc4py, mpi4py-fft and a parallel h5py. Run them by `make libraries`."""

from jobs.conftest import launcher  # noqa: F401
