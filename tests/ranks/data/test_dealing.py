"""Rows that are dealt out by their cost, or sent to their owners."""

import dpm
import numpy as np
import pytest
from hypothesis import strategies as st
from mpi4py import MPI
from support import together

N = MPI.COMM_WORLD.size
COSTS = st.lists(st.sampled_from([0, 0.1, 1, 3, 50]), max_size=30)


def run(fn, *args, **options):
    return dpm.run(fn, *args, result="all", **options)


def weighed(world, costs, as_list):
    def weight(rows):
        return np.roll(costs, s.turn)[rows]

    def check():
        shares = world.comm.allgather(list(rows.local))
        assert [row for share in shares for row in share] == list(range(len(costs)))
        loads = np.array([weight(np.array(share, int)).sum() for share in shares])
        assert abs(loads - loads.mean()).max() <= max(costs, default=0) + 1e-9
        assert any(costs) or np.ptp([*map(len, shares)]) <= 1

    s, first = world.state(turn=0), np.arange(len(costs) * (world.rank == 0))
    rows = world.rows("r", lambda: first.tolist() if as_list else first, weight=weight)
    for _ in world.steps(4):
        check()
        s.turn += 3
        rows.rebalance()
        check()


@together(st.tuples(COSTS, st.booleans(), st.lists(st.integers(1, N), min_size=4, max_size=4)), 60)
def test_each_load_is_within_one_row_of_the_mean(example):
    costs, as_list, sizes = example
    run(weighed, costs, as_list, size=sizes[0], schedule=dict(enumerate(sizes[1:], 1)))


@pytest.mark.parametrize(
    ("rule", "kept"),
    [({"weight": lambda rows: rows >= 8}, 9), ({"owner": lambda rows: (rows > 6) * 1}, 7)],
)
def test_rows_move_once_in_a_grow(rule, kept):
    def fn(world):
        given = rule if world.size > 1 or "weight" in rule else {"owner": np.zeros_like}
        rows = world.rows("r", lambda: np.arange(10), **given)
        list(world.steps(2))
        return len(rows.local), world.history[0].bytes_moved

    assert run(fn, size=1, schedule={1: 2}) == (kept, 8 * (10 - kept))


def test_rows_follow_an_array_through_resizes():
    def fn(world):
        u = world.array("u", (6, 6), axis=(0, 1), periodic=True)
        first = np.argwhere(np.ones((6, 6)))[world.rank :: world.size]
        cells = world.rows("cells", lambda: first, owner=lambda rows: u.owner(*rows.T))
        for _ in world.steps(4):
            np.add.at(u.local, tuple((cells.local % 6 - u.start).T), 1)
            cells.local = cells.local + np.array([1, 4])
            cells.rebalance()
        return world.comm.bcast(u.gather())

    assert (run(fn, size=1, schedule={1: N + 1, 2: max(N - 1, 1), 3: N}) == 4).all()


def test_without_a_rule_rebalance_evens_the_numbers():
    def fn(world):
        rows = world.rows("r", lambda: list(range(2 * world.size * (world.rank == 0))))
        rows.rebalance()
        return world.comm.allgather(rows.local)

    assert run(fn) == [[2 * rank, 2 * rank + 1] for rank in range(N)]


@pytest.mark.parametrize(
    ("rule", "bad", "kind", "words"),
    [
        ("weight", [1, -1], ValueError, r"gave -1.0 for row 1"),
        ("weight", [np.nan, 1], ValueError, r"gave nan for row 0"),
        ("weight", [1, np.inf], ValueError, r"gave inf for row 1"),
        ("weight", [1], ValueError, r"one cost for each of 2 rows, not \(1,\)"),
        ("weight", ["a", "b"], TypeError, "real numbers"),
        ("owner", [0, N], ValueError, f"rank {N}"),
        ("owner", [0, -1], ValueError, "rank -1"),
        ("owner", [0], ValueError, "one destination for each of the 2 rows"),
        ("owner", [0.0, 0.0], TypeError, "integer destinations"),
    ],
)
@pytest.mark.parametrize("make", [list, np.array])
def test_one_members_bad_answer_raises_on_all_and_nothing_is_lost(rule, bad, kind, words, make):
    def fn(world):
        good, is_bad = [world.rank if rule == "owner" else 1] * 2, True

        def declare():
            given = {rule: lambda rows: bad if is_bad and world.rank == world.size - 1 else good}
            return world.rows("r", lambda: make([world.rank] * 2), **given)

        with pytest.raises(kind, match=words):
            declare()
        is_bad = False
        rows, is_bad = declare(), True
        for call in (rows.rebalance, declare):
            with pytest.raises(kind, match=words):
                call()
        return world.comm.allgather(list(world.rows("r", list).local))

    assert run(fn) == [[rank] * 2 for rank in range(N)]


def test_a_bad_weight_at_a_resize_comes_from_the_loop_which_may_be_opened_again():
    def fn(world):
        s = world.state(cost=1, done=[])
        rows = world.rows("r", lambda: np.arange(4), weight=lambda rows: [s.cost] * len(rows))

        def loop():
            for step in world.steps(4):
                s.done.append(step)
                s.cost = -1 if step == 1 else 1

        try:
            loop()
        except ValueError as error:
            s.cost, s.error = 1, str(error)
            loop()
        return s.done, "not negative" in s.error, world.comm.allgather(len(rows.local))

    assert run(fn, size=1, schedule={2: 2}) == ([0, 1, 2, 3], True, [2, 2])


def test_rows_take_one_rule():
    with pytest.raises(ValueError, match="weight= or owner=, but not both"):
        run(lambda world: world.rows("r", list, weight=len, owner=len))
