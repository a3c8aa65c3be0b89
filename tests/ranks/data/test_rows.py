import dpm
import numpy as np
import pytest
from hypothesis import strategies as st
from mpi4py import MPI
from support import together

N = MPI.COMM_WORLD.size


def as_share(numbers, kind):
    if kind == "list":
        return [{"n": n} for n in numbers]
    rows = np.array(numbers, np.int64)
    return rows if kind == "flat" else np.stack([rows, -rows, rows], 1)[:, :2]


def as_numbers(share, kind):
    if kind == "list":
        return [item["n"] for item in share]
    assert kind == "flat" or (share[:, 1] == -share[:, 0]).all()
    return (share if kind == "flat" else share[:, 0]).tolist()


def follow_model(world, kind, counts, seed):
    """Each member also plays every member, on plain lists."""
    firsts = [list(range(sum(counts[:r]), sum(counts[: r + 1]))) for r in range(len(counts))]
    rows = world.rows("rows", lambda: as_share(firsts[world.rank], kind))
    s = world.state(model=firsts)
    for step in world.steps(4):
        if len(s.model) != world.size:
            flat = [n for share in s.model for n in share]
            s.model = [part.tolist() for part in np.array_split(np.array(flat, int), world.size)]
        assert as_numbers(rows.local, kind) == s.model[world.rank]
        targets = world.rng(seed, key=step).integers(world.size, size=sum(counts))
        rows.migrate([targets[n] for n in s.model[world.rank]])
        flat = [n for share in s.model for n in share]
        s.model = [[n for n in flat if targets[n] == rank] for rank in range(world.size)]
        assert as_numbers(rows.local, kind) == s.model[world.rank]
    return sum(map(len, s.model))


@together(
    st.tuples(
        st.sampled_from(["flat", "strided", "list"]),
        st.lists(st.sampled_from([0, 1, 5, 700]), min_size=1, max_size=N),
        st.lists(st.integers(1, N), min_size=3, max_size=3),
        st.integers(0, 99),
    ),
    examples=60,
)
def test_rows_are_dealt_and_migrate_in_order(example):
    kind, counts, sizes, seed = example
    options = {"size": len(counts), "schedule": dict(enumerate(sizes, 1)), "result": "all"}
    assert dpm.run(follow_model, kind, counts, seed, **options) == sum(counts)


@pytest.mark.parametrize("kind", ["strided", "list"])
def test_rows_reach_spawned_members(kind):
    assert dpm.run(follow_model, kind, [9], 1, size=1, schedule={1: N + 1, 3: 2}, result="all") == 9


@pytest.mark.parametrize("kind", ["flat", "list"])
@pytest.mark.parametrize(
    ("destinations", "error", "words"),
    [
        ([0, 99], ValueError, "to rank 99"),
        ([0, -1], ValueError, "to rank -1"),
        ([0], ValueError, "one destination for each of the 2 rows"),
        ([0.0, 0.5], TypeError, "integer destinations"),
    ],
)
def test_a_bad_destination_on_one_member_raises_on_all(kind, destinations, error, words):
    def fn(world):
        rows = world.rows("rows", lambda: as_share([1, 2], kind))
        with pytest.raises(error, match=words):
            rows.migrate(destinations if world.rank == world.size - 1 else [0, 0])
        assert as_numbers(rows.local, kind) == [1, 2]
        rows.migrate([0, 0])
        return as_numbers(rows.local, kind)

    assert dpm.run(fn, result="all") == [1, 2] * N


def test_members_must_agree_on_the_type_of_a_row():
    def fn(world):
        rows = world.rows("rows", lambda: np.zeros(3))
        for _ in world.steps(2):
            rows.local = np.zeros(3, "f4" if world.rank else "f8")

    with pytest.raises(ValueError, match=r"rank 0 .*float64.* rank 1 .*float32"):
        dpm.run(fn, size=2, schedule={1: 1})


def test_an_item_that_cannot_be_pickled_is_reported():
    def fn(world):
        world.rows("rows", lambda: [(i for i in range(3))] * 4)
        for _ in world.steps(2):
            pass

    with pytest.raises(TypeError, match="cannot pickle 'generator'"):
        dpm.run(fn, size=1, schedule={1: 2})


@pytest.mark.parametrize("first", [np.arange(6), np.arange(12, dtype=">i2").reshape(6, 2)])
def test_rows_that_run_empty_keep_their_type(first):
    def fn(world):
        rows = world.rows("rows", lambda: first[world.rank :: world.size])
        for _ in world.steps(3):
            kept = [row for row in rows.local if row.flat[0] % (2 * row.size) == 0]
            rows.local = np.array(kept, first.dtype if kept else None)
            assert (rows.local.dtype, rows.local.shape[1:]) == (first.dtype, first.shape[1:])
        return rows.local.tolist()

    assert dpm.run(fn, size=2, schedule={2: 1}, result="all") == first[::2].tolist()


@pytest.mark.parametrize("empty", [[], np.array([]), np.zeros((0, 5), "U1")])
@pytest.mark.parametrize("holder", [0, 1])
def test_an_empty_share_takes_the_type_of_the_others(empty, holder):
    def fn(world):
        def share(dtype):
            return np.ones((3, 2), dtype) if world.rank == holder else empty

        rows = world.rows("rows", lambda: share("i2"))
        for step in world.steps(3):
            assert (rows.local.dtype, rows.local.shape[1:]) == (["i2", "i4", "f4"][step], (2,))
            if step == 0:
                rows.local = share("i4")
                rows.migrate([1 - holder] * len(rows.local))
            elif step == 1:
                rows.local = share("f4")
        return rows.local.tolist()

    assert dpm.run(fn, size=2, schedule={2: 1}, result="all") == [[1, 1]] * 3
