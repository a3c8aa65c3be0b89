import gc
import random
import sys
import threading
import time
import tracemalloc

import dpm
import numpy as np
import pytest
from hypothesis import strategies as st
from mpi4py import MPI
from support import count_communicators, together

WORLD = MPI.COMM_WORLD
N, RANK = WORLD.size, WORLD.rank
METHODS = ["auto", "dense", "nbx"]


def reference(payloads, comm=WORLD):
    boxed = comm.alltoall([[payloads[r]] if r in payloads else [] for r in range(comm.size)])
    return {source: box[0] for source, box in enumerate(boxed) if box}


@together(
    st.tuples(
        st.sampled_from(METHODS),
        st.dictionaries(
            st.tuples(st.integers(0, N - 1), st.integers(0, N - 1)),
            st.sampled_from([0, 1, 8, 3935, 3944, 3945, 4096, 100_000]),
        ),
    ),
    examples=100,
)
def test_any_pattern_matches_an_all_to_all(example):
    method, sizes = example
    out = {
        to: random.Random(to + 9 * RANK).randbytes(n) for (by, to), n in sizes.items() if by == RANK
    }
    assert list(dpm.exchange(out, method=method).items()) == list(reference(out).items())


@pytest.mark.parametrize("method", METHODS)
def test_thousands_of_rounds_with_uneven_delays(method):
    chance = random.Random(RANK)
    rounds = [{to: (i, RANK) for to in range(N) if chance.random() < 0.4} for i in range(2000)]
    received = []
    for payloads in rounds:
        if chance.random() < 0.02:
            time.sleep(chance.random() / 1000)
        received.append(dpm.exchange(payloads, method=method))
    assert received == [reference(payloads) for payloads in rounds]


ARRAYS = [
    np.arange(24.0).reshape(2, 3, 4)[:, ::-1, ::2],
    np.asfortranarray(np.arange(6, dtype="c8").reshape(2, 3)),
    np.array(True),
    np.zeros((0, 3), "f2"),
    np.arange(3, dtype=">i4"),
    np.arange(2).reshape([1] * 8 + [2]),
    np.array(["é", "long"]),
    np.array(["2020-01-01"], "M8[D]"),
    np.ones(3000, np.dtype([("a", "i1"), ("b", "f8", 2)], align=True))[::2],
]


def test_arrays_and_bytes_keep_their_form_and_are_never_pickled(monkeypatch):
    monkeypatch.setattr("dpm._base.payloads.dumps", None)
    for sent in [*ARRAYS, b"", b"abc", bytearray(b"abc")]:
        for got in dpm.exchange(dict.fromkeys(range(N), sent)).values():
            assert type(got) is type(sent)
            if isinstance(sent, np.ndarray):
                assert (got.dtype, got.shape, got.flags.writeable) == (sent.dtype, sent.shape, True)
                assert not np.shares_memory(got, sent)
            assert np.array_equal(got, sent)


@pytest.mark.parametrize("method", METHODS)
def test_a_description_may_be_longer_than_an_eager_message(method):
    wide = np.dtype([(f"field {n}", "i1") for n in range(900)])
    for rows in 0, 1, 9:
        sent = {peer: np.full(rows, RANK, wide if RANK % 2 else "i1") for peer in range(N)}
        received = dpm.exchange(sent, WORLD, method)
        assert list(received) == list(range(N))
        for source, array in received.items():
            assert array.dtype == (wide if source % 2 else "i1")
            assert array.tobytes() == bytes([source]) * rows * array.itemsize


def test_other_objects_are_pickled():
    sent = [None, {"a": 1}, np.array([{}, 1], object), np.ma.masked_equal([1, 2], 2), np.float32(1)]
    for payload in sent:
        assert repr(dpm.exchange({np.int64((RANK + 1) % N): payload})) == repr(
            {(RANK - 1) % N: payload}
        )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("bad", "error", "words"),
    [
        ({N: b""}, ValueError, f"sends to rank {N}"),
        ({-1: b""}, ValueError, "sends to rank -1"),
        ({2**40: b""}, ValueError, "cannot send to"),
        ({"0": b""}, TypeError, "cannot send to '0'"),
        ({0: threading.Lock()}, TypeError, "cannot pickle"),
        ([b""], TypeError, "not a dict"),
    ],
)
def test_a_problem_on_one_rank_raises_on_all_and_the_next_exchange_works(method, bad, error, words):
    fine = dict.fromkeys(range(N), np.ones(10_000))
    with pytest.raises(error, match=f"rank {N - 1} .*{words}"):
        dpm.exchange(bad if RANK == N - 1 else fine, method=method)
    assert dpm.exchange({0: RANK}, method=method) == ({r: r for r in range(N)} if RANK == 0 else {})


def test_an_interrupt_while_pickling_stays_what_it_is_and_the_others_hear_of_it():
    class Slow:
        def __reduce__(self):
            raise KeyboardInterrupt

    with pytest.raises(TypeError if RANK else KeyboardInterrupt):
        dpm.exchange({0: b"" if RANK else Slow()})
    assert dpm.exchange({RANK: b"next"}) == {RANK: b"next"}


def use_everything(comm):
    everyone = dict.fromkeys(range(comm.size), np.ones(5000))
    assert list(dpm.exchange(everyone, comm)) == list(everyone)
    assert dpm.rollup([comm.rank], comm, combine=list.__add__) in (None, list(everyone))
    group = dpm.handshake(["all"], comm)["all"]
    assert group.size == len(dpm.Clock(comm).offsets()) == comm.size
    group.free()
    with dpm.Exchanger(comm) as plan:
        plan.sends.set(0, b"x")
        plan.receives.discover()
        plan.start()
        plan.wait()
        assert [bytes(plan.receives.buffer(r)) for r in plan.receives.peers] in (
            [],
            [b"x"] * comm.size,
        )


def test_the_users_messages_are_never_touched_and_nothing_is_left():
    before = count_communicators()
    comm = WORLD.Dup()
    waiting = comm.irecv()
    use_everything(comm)
    assert not waiting.test()[0]
    comm.Barrier()
    comm.send("mine", RANK)
    assert waiting.wait() == "mine"
    comm.free()
    assert count_communicators() == before


def test_all_work_in_a_world_that_is_resized():
    def fn(world):
        for _ in world.steps(3):
            use_everything(world.comm)
            sources = list(dpm.exchange({0: b""}))  # comm=None is the current world
        return sources

    assert dpm.run(fn, schedule={1: 1, 2: N + 1}, result="all") == list(range(N + 1))


def test_no_reference_or_memory_leaks():
    payload, table = np.ones(3), {"a": 1}

    def calls():
        use_everything(WORLD)
        for item in (payload, table, ARRAYS[-1], b"abc"):
            dpm.exchange({0: item})
            dpm.rollup(item)
        with pytest.raises(TypeError):
            dpm.exchange({0: payload, "x": table})

    calls()
    tracemalloc.start()
    measures = []
    for _ in range(3):
        for _ in range(100):
            calls()
        gc.collect()
        sys._clear_type_cache()  # it keeps up to 4,096 attribute names
        measures.append(
            (sys.getrefcount(payload), sys.getrefcount(table), tracemalloc.get_traced_memory()[0])
        )
    tracemalloc.stop()
    assert measures[1][:2] == measures[2][:2]
    assert measures[2][2] - measures[1][2] < 100 * 16  # less than one object for each round


@pytest.mark.skipif(N == 1, reason="one rank never waits")
@pytest.mark.parametrize(
    "call",
    [lambda: dpm.exchange({}), lambda: dpm.rollup(b""), lambda: dpm.handshake([]), dpm.Clock],
)
def test_the_gil_is_released_while_waiting(call):
    """The others come only once a thread of rank 0 has run, which needs the GIL."""
    if RANK == 0:
        timer = threading.Timer(0.05, lambda: [WORLD.send(None, r) for r in range(1, N)])
        timer.start()
        call()
        timer.join()
    else:
        assert WORLD.recv(source=0) is None
        call()
