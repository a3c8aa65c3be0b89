"""Running a function through a change, whatever the number of ranks."""

import copy

import dpm
import numpy as np
from mpi4py import MPI

SIZE = MPI.COMM_WORLD.size


def collected(programs):
    """Return a decorator that adds a function, or a class with a method `run`, to that dict."""

    def collect(*words):
        def add(program):
            programs[program.__name__] = program, words
            return program

        return add

    return collect


def fresh(program):
    return program().run if isinstance(program, type) else program


def changed(program, folder):
    """Shrink and grow again. One rank alone resumes from a checkpoint instead."""
    if SIZE > 1:
        return dpm.run(fresh(program), schedule={3: 1, 6: SIZE}, result="all")
    dpm.run(fresh(program), checkpoint=folder, checkpoint_every=5)
    return dpm.run(fresh(program), checkpoint=folder, checkpoint_every=5, resume="changed")


def unchanged(program):
    return copy.deepcopy(dpm.run(fresh(program), result="all"))


def total(world, array):
    return float(world.comm.allreduce(np.sum(array)))


def ramp(start, stop):
    return np.arange(start, stop, dtype=float)
