"""kwargs= of dpm.run."""

import dpm
import numpy as np
import pytest
from mpi4py import MPI

WORLD = MPI.COMM_WORLD


def test_keywords_reach_newcomers_even_with_the_names_of_options():
    def fn(world, first, *, size, fn, table):
        list(world.steps(2))
        return set(world.comm.allgather((first, size, fn, table.sum(), table.flags.writeable)))

    kwargs = {"size": "large", "fn": None, "table": np.arange(4)}
    seen = dpm.run(fn, 1, kwargs=kwargs, schedule={1: WORLD.size + 1}, result="all")
    assert seen == {(1, "large", None, 6, False)}


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"kwargs": [1]}, TypeError, "kwargs must be a dict, not list"),
        ({"kwargs": {1: 2}}, TypeError, "each key of kwargs must be a string"),
        ({"kwargs": {"comm": WORLD}}, dpm.UsageError, "argument 'comm' holds an MPI object"),
        ({"initializer": 3}, TypeError, "initializer must be a function"),
    ],
)
def test_bad_keywords_are_refused(options, kind, words):
    with pytest.raises(kind, match=words):
        dpm.run(lambda world, **kwargs: None, **options)


@pytest.mark.skipif(WORLD.size < 2, reason="needs two ranks")
@pytest.mark.parametrize(
    ("kwargs", "words"),
    [
        ({"a": WORLD.rank}, "argument 'a' of the function differs"),
        ({str(WORLD.rank): 0}, "kwargs is"),
    ],
)
def test_all_must_pass_the_same(kwargs, words):
    with pytest.raises(ValueError, match=words):
        dpm.run(lambda world, **kwargs: None, kwargs=kwargs)
