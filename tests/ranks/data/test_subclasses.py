"""Subclasses of arrays keep their attributes in every kind of declared data."""

import threading
import types

import dpm
import numpy as np
import pytest

WANDER = {"size": 2, "schedule": {1: 1, 2: 2}, "leavers": "park", "result": "all"}


class Measured(np.ndarray):
    def __array_finalize__(self, source):
        self.unit = getattr(source, "unit", "m")


class Slotted(np.ndarray):
    __slots__ = ("unit",)
    __array_finalize__ = Measured.__array_finalize__


class SelfPickling(Measured):
    """Its own pickle knows of the lock, but not of the unit."""

    def __reduce__(self):
        return with_a_lock, (self.tolist(),)


def with_a_lock(values):
    made = np.array(values).view(SelfPickling)
    made.lock = threading.Lock()
    return made


MAKERS = {
    "plain": lambda: np.ones(2).view(Measured),
    "slots": lambda: np.ones((2, 3), order="F").view(Slotted),
    "own pickle": lambda: with_a_lock([1.0, 2.0]),
    "masked": lambda: np.ma.array([1.0, 2.0], mask=[0, 1], fill_value=7, hard_mask=True),
    "masked subclass": lambda: np.ma.array(np.ones(2).view(Measured), mask=[0, 1]),
    "matrix": lambda: np.ones((2, 2)).view(np.matrix),
    "objects": lambda: np.array([[1], None], object).view(Measured),
    "big-endian": lambda: np.ones(2, ">f8").view(Measured),
}


def make(kind):
    made = MAKERS[kind]()
    made.unit = "km"
    return made


def describe(it):
    own = [getattr(it, name, None) for name in ("unit", "fill_value", "hardmask", "baseclass")]
    return type(it), it.tolist(), it.dtype.str, it.flags.fnc, hasattr(it, "lock"), own


@pytest.mark.parametrize("kind", MAKERS)
def test_it_comes_back_as_it_was(kind):
    def fn(world):
        s = world.state(it=make(kind))
        world.keep("it", holder := types.SimpleNamespace(it=make(kind)), "it")
        once = world.once("once", lambda: make(kind))
        phase = world.phase("phase", lambda world: make(kind))
        rows, tally = world.rows("rows", lambda: [make(kind)]), world.tally("tally", [])
        for step in world.steps(3):
            if step == 0:
                tally.add([make(kind)])
        found = [s.it, holder.it, once, phase, *rows.local, *tally.total()]
        return world.comm.allreduce([*map(describe, found)])

    assert dpm.run(fn, **WANDER) == [describe(make(kind))] * 14


def test_members_that_disagree_on_an_attribute_are_refused():
    def fn(world):
        world.state(depth=make("plain")).depth.unit = f"unit {world.rank}"
        list(world.steps(3))

    with pytest.raises(dpm.UsageError, match="disagree on the field 'depth'"):
        dpm.run(fn, **WANDER)
