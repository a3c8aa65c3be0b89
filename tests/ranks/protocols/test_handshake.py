import dpm
import pytest
from hypothesis import strategies as st
from mpi4py import MPI
from support import together

WORLD = MPI.COMM_WORLD
N, RANK = WORLD.size, WORLD.rank
NAMES = st.lists(st.sampled_from(["", "a", "ab", "océan 海", "x" * 70_000]), max_size=4)


@together(st.lists(NAMES, min_size=N, max_size=N), examples=40)
def test_each_group_holds_those_who_name_it(lists):
    groups = dpm.handshake(lists[RANK])
    assert list(groups) == list(dict.fromkeys(lists[RANK]))
    for name in sorted(groups):
        assert groups[name].allgather(RANK) == [r for r in range(N) if name in lists[r]]
        groups[name].free()


@pytest.mark.parametrize(
    ("names", "error"),
    [("ocean", TypeError), ([1], TypeError), (None, TypeError), (["\0"], ValueError)],
)
def test_a_rank_with_bad_names_finishes_before_it_raises(names, error):
    if RANK == 0:
        with pytest.raises(error):
            dpm.handshake(names)
    else:
        group = dpm.handshake(["o"])["o"]
        assert group.size == N - 1
        group.free()


@pytest.mark.skipif(N == 1, reason="an intercommunicator needs two sides")
def test_an_intercommunicator_is_refused():
    half = WORLD.Split(RANK % 2)
    inter = half.Create_intercomm(0, WORLD, 1 - RANK % 2)
    with pytest.raises(ValueError, match="intracommunicator"):
        dpm.handshake(["a"], inter)
    inter.free()
    half.free()
