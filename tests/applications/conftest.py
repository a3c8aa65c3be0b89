"""These tests need LAMMPS and GROMACS beside mpiexec. Run them by `make applications`."""

from jobs.conftest import launcher  # noqa: F401
