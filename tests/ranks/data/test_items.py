"""Items by global id follow whatever partition each entry makes."""

import os

import dpm
import numpy as np
import pytest
from hypothesis import strategies as st
from mpi4py import MPI
from support import together

N = MPI.COMM_WORLD.size
SCHEDULE = {3: 1, 6: N} if N > 1 else {3: 2, 6: 1}
IDS = st.one_of(
    st.sets(st.integers(-(2**63), 2**63 - 1), max_size=30),
    st.sets(st.integers(-5, 40), max_size=40),
    st.builds(range, st.integers(0, 3), st.integers(0, 3000), st.integers(1, 7)),
).map(sorted)
FORMS = st.sampled_from([(), (2,), (3,), (2, 5), (0,)])
SIZES = st.lists(st.integers(1, N), min_size=4, max_size=4)


def run(fn, *args, **options):
    return dpm.run(fn, *args, result="all", **options)


def partition(world, everyone, seed):
    """Return this member's ids with some ghosts, and how many it owns. Some members get none."""
    chance = np.random.default_rng([seed, world.size])
    everyone = chance.permutation(np.array(everyone, np.int64))
    owners = chance.integers(chance.integers(world.size), world.size, len(everyone))
    own = everyone[owners == world.rank]
    ghosts = np.random.default_rng([seed, world.rank]).choice(everyone, len(everyone) // 3)
    return np.concatenate([own, ghosts]), len(own)


def values_of(ids, step, shape, is_ragged):
    lengths = ids % 4 if is_ragged else np.ones(len(ids), int)
    places = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
    rows = np.add.outer(np.repeat(ids % 1009, lengths) + places / 4 + step, np.zeros(shape))
    rows += np.arange(np.prod(shape)).reshape(shape) / 64
    return np.append(0, lengths.cumsum()), rows


def scattered(world, everyone, seed, shape, is_ragged, steps=4):
    ids, owned = partition(world, everyone, seed)
    offsets, rows = values_of(ids, 0, shape, is_ragged)

    def put(values):
        offsets[:], rows[:] = values if is_ragged else (offsets, values)

    get = (lambda: (offsets, rows)) if is_ragged else lambda: rows
    world.items("x", lambda: ids, get, put, lambda: owned)
    for step in world.steps(steps):
        expected = values_of(ids, step, shape, is_ragged)
        assert np.array_equal(offsets, expected[0]) and np.array_equal(rows, expected[1])
        rows += 1
    return world.comm.allreduce(owned)


@together(st.tuples(IDS, st.integers(0, 99), FORMS, st.booleans(), SIZES), 25)
def test_each_id_keeps_its_values(example):
    *arguments, sizes = example
    schedule = dict(enumerate(sizes[1:], 1))
    assert run(scattered, *arguments, size=sizes[0], schedule=schedule) == len(arguments[0])


@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize("sizes", [(1, N), (N, 1), (N, N)])
def test_a_checkpoint_is_resumed_at_any_size(folder, sizes, is_ragged):
    options = {"checkpoint": folder, "checkpoint_every": 3, "resume": "changed"}
    for size, steps in zip(sizes, (5, 8), strict=True):
        arguments = range(0, 900, 9), 1, (2,), is_ragged, steps
        assert run(scattered, *arguments, size=size, **options) == 100


def cyclic(world, n=10):
    return np.arange(n)[world.rank :: world.size].copy()


def decaying(world, mistake=None):
    ids = cyclic(world) + (world.size if mistake == "renumbered" else 0)
    ids = ids[: len(ids) - (mistake == "fewer" and world.generation > 0)]
    ids = np.arange(len(ids)) // 2 if mistake == "twice" else ids
    x, other = 1.0 + ids, np.zeros(len(ids))

    def put(values):
        x[:] = values[::-1] if mistake == "reversed" else x if mistake == "no put" else values

    world.items("x", lambda: ids, lambda: x, put)
    if mistake == "overwritten":
        x[:] = 1
    for step in world.steps(8):
        x *= 0.5
        if mistake == "undeclared":
            other += x
        if mistake == "new ids" and step == 2:
            ids += 100
    return world.comm.allreduce(x @ ids + other.sum())


def test_a_right_program_has_its_answer_and_one_rehearsal():
    def counted(world):
        if world.rank == 0:
            os.write(world.context, b"x")  # which no rehearsal can undo
        return decaying(world)

    read, write = os.pipe()
    assert run(counted, schedule=SCHEDULE, context=write) == 330 / 256
    os.close(write)
    with open(read) as entries:
        assert MPI.COMM_WORLD.bcast(entries.read()) == "xxxx"


def test_ghosts_may_be_out_of_date_between_steps():
    def fn(world):
        own = cyclic(world)
        ids, u, v = np.append(own, (own + 1) % 10), *np.ones((2, 2 * len(own))).copy()

        def put(values):
            u[:], v[:] = values.T

        world.items("uv", lambda: ids, lambda: np.column_stack([u, v]), put, own.__len__)
        for _ in world.steps(8):
            whole = world.comm.allreduce(np.bincount(own, u[: len(own)], 10))
            u[len(own) :] = whole[ids[len(own) :]]
            u[: len(own)] += u[len(own) :]
        return world.comm.allreduce(u[: len(own)].sum())

    assert run(fn, schedule=SCHEDULE) == 2560


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("renumbered", 'of the items "x", but no member had it before the change'),
        ("fewer", "no member owns it now, so it would be lost"),
        ("twice", 'the id [0-4] of the items "x" is owned'),
        ("no put", r"get\(\) of the items 'x' does not return what put\(\)"),
        ("reversed", r"get\(\) of the items 'x' does not return what put\(\)"),
        ("overwritten", "changes items 'x'"),
        ("undeclared", "other"),
        ("new ids", "Every entry must name the ids that the last one ended with"),
    ],
)
def test_a_mistake_is_an_error_on_all(mistake, words):
    with pytest.raises(dpm.UsageError, match=words):
        run(decaying, mistake, schedule=SCHEDULE)


def test_new_ids_are_refused_before_a_checkpoint_has_them(folder):
    with pytest.raises(dpm.UsageError, match="Every entry must name"):
        run(decaying, "new ids", checkpoint=folder, checkpoint_every=4)
    assert not list(folder.glob("dpm-0*"))


def test_ids_may_wander_between_members_and_variables_be_rebound():
    def fn(world):
        ids = cyclic(world)
        x = ids * 1.0

        def put(values):
            nonlocal x
            x = values

        world.items("x", lambda: ids, lambda: x, put)
        for _ in world.steps(8):
            right, left = (world.rank + 1) % world.size, (world.rank - 1) % world.size
            ids, x = world.comm.sendrecv((ids, x + ids), right, source=left)
        return world.comm.allreduce(x @ ids)

    assert run(fn, schedule=SCHEDULE) == 9 * 285


def test_a_mesh_may_be_refined_if_the_set_up_can_make_it_again():
    def fn(world):
        s = world.state(n=4)
        mesh = {"ids": cyclic(world, s.n)}
        mesh["x"] = np.zeros(len(mesh["ids"]))
        world.items("x", lambda: mesh["ids"], lambda: mesh["x"], lambda x: mesh.update(x=x))
        for _ in world.steps(8):
            s.n += 1
            mesh["ids"] = cyclic(world, s.n)
            mesh["x"] = np.append(mesh["x"], 0)[: len(mesh["ids"])] + 1
        return world.comm.allreduce(mesh["x"].sum())

    assert run(fn, schedule=SCHEDULE) == 4 * 8 + 36


def test_a_second_declaration_repartitions_and_a_drop_starts_afresh():
    def declare(world, ids, x):
        world.items("x", lambda: ids, lambda: x, lambda values: x.__setitem__(..., values))
        return x.tolist()

    def fn(world):
        ids, others = cyclic(world), 9 - cyclic(world)
        declare(world, ids, ids * 2)
        assert declare(world, others, others * 0) == (others * 2).tolist()
        world.drop("x")
        return declare(world, ids[:1], np.array([7]))

    assert run(fn) == [7]


def test_an_empty_member_need_not_know_the_type():
    def fn(world):
        ids = [5, 2**62] if world.rank == world.size - 1 else []
        x = [np.array((id_, 0), "i8,f4")[()] for id_ in ids]

        def put(values):
            x[:] = values

        world.items("x", lambda: ids, lambda: np.array(x), put)
        for _ in world.steps(8):
            put([np.array((it["f0"], it["f1"] + 1), it.dtype)[()] for it in x])
        return world.comm.allreduce([it.item() for it in x])

    assert run(fn, schedule=SCHEDULE) == [(5, 8), (2**62, 8)]


@pytest.mark.parametrize(
    ("wrong", "error", "words"),
    [
        ({"ids": lambda: [0.5]}, TypeError, "ids of items 'x' on rank .* must be a 1-D array of"),
        ({"ids": [0]}, TypeError, "ids of items 'x' must be a function"),
        ({"get": lambda: [1, 2]}, ValueError, "are for 2 ids, but it names 1"),
        ({"get": lambda: None}, TypeError, "must be an array, or a pair"),
        ({"get": lambda: [[1], [2, 3]]}, ValueError, r"give them as \(offsets, flat\)"),
        ({"get": lambda: ([0, 3], [1.0])}, ValueError, "offsets must rise from 0 to len"),
        ({"get": lambda: [object()]}, TypeError, "object dtype"),
        ({"get": lambda: np.ma.masked_all(1)}, TypeError, "would lose their mask"),
        ({"owned": lambda: 2}, ValueError, "must be at most 1"),
        ({"owned": lambda: 0}, dpm.UsageError, "only as a ghost, and no member owns it"),
    ],
)
def test_bad_input_on_one_member_is_an_error_on_all_and_changes_nothing(wrong, error, words):
    def fn(world):
        right = {"ids": lambda: [world.rank], "get": lambda: [1.0], "put": pytest.fail}
        with pytest.raises(error, match=words):
            world.items("x", **right | (wrong if world.rank == world.size - 1 else {}))
        world.items("x", **right)
        return True

    assert run(fn)


def test_check_elastic_finds_ids_that_depend_on_the_size():
    def renumbered(world):
        places = cyclic(world)
        ids = (world.comm.exscan(len(places)) or 0) + np.arange(len(places))
        x = np.zeros(len(ids))
        world.items("x", lambda: ids, lambda: x, lambda values: x.__setitem__(..., values))
        for _ in world.steps(8):
            x += places
        return world.comm.allreduce(x @ places)

    dpm.testing.check_elastic(decaying)
    with pytest.raises(AssertionError, match="items 'x'"):
        dpm.testing.check_elastic(renumbered)
