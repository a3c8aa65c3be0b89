"""Large containers of plain values, which take a short way through pickling and hashing."""

import pickle

import dpm
import pytest
from dpm._base import flat
from dpm._fingerprint.graph import checksum
from hypothesis import given, settings
from hypothesis import strategies as st
from mpi4py import MPI

ATOMS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(),
    st.text(max_size=60),
    st.binary(max_size=255),
)
ITEMS = ATOMS | st.lists(ATOMS, max_size=8).map(tuple)


@settings(max_examples=60, deadline=None, database=None)
@given(st.lists(ITEMS, max_size=6), st.sampled_from([0, 1, 500, 1000]))
def test_a_pickle_gives_back_the_same_values_and_types(items, copies):
    listed = items * copies
    for value in listed, tuple(listed), dict(enumerate(listed)), dict.fromkeys(items):
        assert ascii(pickle.loads(dpm._core.pickle_flat(value, True))) == ascii(value)


@pytest.mark.parametrize("odd", [2**63, "x" * 256, "é" * 200, "\ud800", [], ((),), (0,) * 9, 1j])
def test_anything_else_takes_the_long_way(odd):
    assert flat.digest([*range(300), odd]) is flat.digest({0: odd}) is None


def test_a_string_that_occurs_many_times_is_not_multiplied():
    assert flat.dumps(["label"] * 300) is None


def test_a_digest_follows_each_change():
    table = dict.fromkeys(range(300), 0)
    digests = [flat.digest(table)]
    for value in 1, 1.0, True, "1", b"1", (1,), -0.0, 0.0, 0:
        table[7] = value
        digests.append(flat.digest(table))
    assert digests[0] == digests[-1] and len(set(digests)) == len(digests) - 1


def test_a_dict_has_the_fingerprint_that_checkpoints_hold():
    table = {f"k{n}": n / 3 for n in range(999)}
    for value in table, table, dict(reversed(table.items())):
        assert checksum(value) == 12542887846671066557


def count_in(world, table):
    for step in world.steps(6):
        table[step % 2] += 1
    return table[0]


@pytest.mark.skipif(MPI.COMM_WORLD.size < 2, reason="it takes two ranks")
@pytest.mark.parametrize("kind", [list, lambda values: dict(enumerate(values))])
def test_an_argument_that_differs_or_that_the_steps_change_is_refused(kind):
    with pytest.raises(ValueError, match="argument 1 of the function differs"):
        dpm.run(count_in, kind([0] * 999 + [MPI.COMM_WORLD.rank]))
    with pytest.raises(dpm.UsageError, match="`table`"):
        dpm.run(count_in, kind([0] * 1000), schedule={3: 1})
