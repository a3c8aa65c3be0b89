"""Values are compared by what they hold."""

import collections
import pickle
import re

import numpy as np
import pytest
from dpm._base import payloads


class Box:
    def __init__(self, inner):
        self.inner = inner


class ById(Box):
    def __eq__(self, other):
        return isinstance(other, ById)

    def __hash__(self):
        return 0


class Named(list):
    def __init__(self, name):
        self.name = name


def cycle(value):
    made = []
    made += [made, value]
    return made


def chain(value):
    for _ in range(5000):
        value = [value]
    return value


MAKERS = {
    "after a cycle": cycle,
    "deep": chain,
    "set of objects": lambda n: {Box(0), Box(n)},
    "set with a lax ==": lambda n: {ById(n)},
    "set with a NaN": lambda n: {float("nan"), n},
    "keys by identity": lambda n: {Box(0): 0, Box(1): n},
    "a key": lambda n: {Box(n): 0},
    "order": lambda n: collections.OrderedDict.fromkeys([n, 3 - n]),
    "factory": lambda n: collections.defaultdict([int, list][n - 1]),
    "subclass": Named,
    "closure": lambda n: lambda: n,
    "code": lambda n: [lambda: 1, lambda: 2][n - 1],
    "method": lambda n: Box(n).__init__,
    "pattern": lambda n: re.compile("a" * n),
    "NaN in one part": lambda n: complex("nan") + n * 1j,
    "NaN in an array": lambda n: np.array([complex("nan") + n * 1j]),
    "precision": lambda n: [np.float32(0.1), 0.1][n - 1],
    "mask": lambda n: np.ma.array([1, 1], mask=[0, n - 1]),
    "record": lambda n: np.array([(1, [n])], "i4,O")[0],
    "generator": np.random.default_rng,
}


@pytest.mark.parametrize("name", MAKERS)
def test_equal_values_are_the_same_and_others_are_not(name):
    make = MAKERS[name]
    assert payloads.same(make(1), make(1))
    assert not payloads.same(make(1), make(2))


def test_a_difference_beyond_a_cycle_is_found_in_a_pickle():
    assert payloads.matches(cycle(1), pickle.dumps(cycle(1)))
    assert not payloads.matches(cycle(1), pickle.dumps(cycle(2)))


def test_comparing_does_not_use_up_an_iterator():
    own = iter([1, 2])
    assert payloads.same(own, iter([1, 2])) and list(own) == [1, 2]
