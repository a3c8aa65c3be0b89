import operator
import threading

import dpm
import pytest
from hypothesis import strategies as st
from mpi4py import MPI
from support import together

WORLD = MPI.COMM_WORLD
N, RANK = WORLD.size, WORLD.rank


@together(
    st.tuples(
        st.integers(0, N - 1),
        st.sampled_from([None, 1, 2, 3]),
        st.lists(st.sampled_from([0, 1, 100_000]), min_size=N, max_size=N),
        st.sampled_from([None, 60]),
    ),
    examples=60,
)
def test_rank_order_for_any_root_and_fanout(example):
    root, fanout, sizes, timeout = example
    payloads = [bytes([rank]) * size if rank % 3 else [rank] for rank, size in enumerate(sizes)]
    options = {"root": root, "fanout": fanout, "timeout": timeout}
    listed = dpm.rollup(payloads[RANK], **options)
    joined = dpm.rollup(f"{RANK},", combine=operator.add, **options)
    expected = payloads, "".join(f"{rank}," for rank in range(N))
    assert (listed, joined) == (expected if root == RANK else (None, None))


@pytest.mark.skipif(N == 1, reason="the root cannot be late for itself")
@pytest.mark.parametrize("fanout", [1, 8])
@pytest.mark.parametrize("is_first_call", [False, True])
def test_a_timeout_names_the_missing_rank_and_its_late_data_is_dropped(fanout, is_first_call):
    """With a fan-out of 1, the late rank hides all those above it, which are not missing."""
    comm = WORLD.Dup()
    if not is_first_call:
        dpm.rollup(b"", comm)
    comm.Barrier()
    if RANK == 0:
        with pytest.raises(dpm.Timeout, match=f"1 of {N} ranks are missing: 1$") as raised:
            dpm.rollup(b"old", comm, fanout=fanout, timeout=1.5)
        assert raised.value.missing == [1]
        comm.send(None, 1)
    else:
        if RANK == 1:
            comm.recv(source=0)
        assert dpm.rollup(b"old", comm, fanout=fanout, timeout=1.5) is None
    assert dpm.rollup(b"new", comm, fanout=fanout) == ([b"new"] * N if RANK == 0 else None)
    comm.free()


def test_data_that_has_come_is_not_late():
    dpm.rollup(b"")  # the first on a communicator needs every rank
    if RANK > 0:
        dpm.rollup(b"here", timeout=0.2)
    WORLD.Barrier()
    if RANK == 0:
        assert dpm.rollup(b"here", timeout=0) == [b"here"] * N


@pytest.mark.parametrize("combine", [None, max])
def test_a_payload_that_cannot_be_pickled_is_reported_on_the_root(combine):
    payload = threading.Lock() if RANK == N - 1 else 1
    if RANK == 0:
        with pytest.raises(dpm.MemberError, match="cannot pickle") as raised:
            dpm.rollup(payload, combine=combine)
        assert raised.value.rank == N - 1
    else:
        dpm.rollup(payload, combine=combine)


@pytest.mark.skipif(N == 1, reason="one payload is never combined")
def test_a_failing_combine_is_reported_on_the_root():
    if RANK == 0:
        with pytest.raises(dpm.MemberError, match="ZeroDivisionError"):
            dpm.rollup(0, combine=operator.truediv, fanout=1)
    else:
        dpm.rollup(0, combine=operator.truediv, fanout=1)


@pytest.mark.skipif(N == 1, reason="one payload is never combined")
@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("interrupted", sorted({0, max(N - 2, 0)}))
def test_an_interrupt_in_combine_stays_what_it_is(kind, interrupted):
    def combine(left, right):
        if interrupted == RANK:
            raise kind("mine")
        return left + right

    if interrupted == RANK:
        with pytest.raises(kind, match="mine"):
            dpm.rollup(1, combine=combine, fanout=1)
    elif RANK == 0:
        with pytest.raises(dpm.MemberError, match="combine did not return") as raised:
            dpm.rollup(1, combine=combine, fanout=1)
        assert raised.value.rank == interrupted
    else:
        dpm.rollup(1, combine=combine, fanout=1)
    assert dpm.rollup(1, combine=operator.add) == (N if RANK == 0 else None)


@pytest.mark.parametrize("options", [{"root": N}, {"fanout": 0}, {"timeout": -1}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        dpm.rollup(b"", **options)
