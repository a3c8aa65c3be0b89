"""A PETSc vector whose memory is a buffer forgets its cached norms, even if dpm does not own it."""

import pytest

SCRIPT = """
    import sys, dpm, numpy as np, petsc4py
    from mpi4py import MPI

    def double(world, way):
        from petsc4py import PETSc

        u = PETSc.Vec().createMPI(8, comm=world.comm)
        if way == "createWithArray":
            memory = np.empty(u.getLocalSize())
            u = PETSc.Vec().createWithArray(memory, comm=world.comm)
        else:
            memory = np.asarray(u) if way == "asarray" else u.array.reshape(1, -1)[0]
        u.set(0.0)
        buffer = (lambda: u.array) if way == "function" else memory
        box = slice(*u.getOwnershipRange())
        world.array("u", 8, box=box, buffer=buffer, init=lambda a, b: np.ones(b[0] - a[0]))
        for step in world.steps(4):
            u.scale(2.0)
        return u.norm(PETSc.NormType.N1)

    def start_petsc():
        petsc4py.init([], comm=MPI.COMM_SELF)

    options = {"size": 1, "schedule": {2: 2}, "initializer": start_petsc, "result": "all"}
    assert dpm.run(double, sys.argv[1], **options) == 128
"""


@pytest.mark.parametrize("way", ["array", "asarray", "function", "createWithArray"])
def test_the_norm_is_that_of_the_declared_values(launcher, way):
    launcher.python(SCRIPT, way)
