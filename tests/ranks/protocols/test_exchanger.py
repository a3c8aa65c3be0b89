import collections

import dpm
import numpy as np
import pytest
from hypothesis import strategies as st
from mpi4py import MPI
from support import together

WORLD = MPI.COMM_WORLD
N, RANK = WORLD.size, WORLD.rank
NEXT, PREVIOUS = (RANK + 1) % N, (RANK - 1) % N
PATTERNS = st.dictionaries(
    st.tuples(st.integers(0, N - 1), st.integers(0, N - 1)), st.sampled_from([0, 5, 100_000])
)


def sizes(side):
    return {peer: len(side.buffer(peer)) for peer in side.peers}


@together(st.lists(st.tuples(st.booleans(), PATTERNS), max_size=4), examples=40)
def test_discovery_in_both_directions_again_and_again(rounds):
    with dpm.Exchanger(tag=7) as plan:
        for from_sends, pattern in rounds:
            sends = {to: size for (by, to), size in pattern.items() if by == RANK}
            receives = {by: size for (by, to), size in pattern.items() if to == RANK}
            known, unknown = (plan.sends, plan.receives)[:: 1 if from_sends else -1]
            known.clear()
            for peer, size in (sends if from_sends else receives).items():
                known.resize(peer, size)
            unknown.discover()
            unknown.discover()
            assert (sizes(plan.sends), sizes(plan.receives)) == (sends, receives)
            for peer in sends:
                plan.sends.buffer(peer)[:] = 10 * RANK + peer
            plan.start()
            plan.wait()
            assert all((plan.receives.buffer(peer) == 10 * peer + RANK).all() for peer in receives)


def ring(data, **options):
    plan = dpm.Exchanger(**options)
    plan.sends.set(NEXT, data)
    plan.receives.discover()
    return plan


def test_set_resize_and_clear():
    with ring(np.arange(6, dtype="u1")[::2]) as plan:
        plan.sends.resize(NEXT, 5)
        assert plan.sends.buffer(NEXT).tolist() == [0, 2, 4, 0, 0]
        plan.sends.clear(NEXT)
        assert plan.sends.peers == []
        with pytest.raises(ValueError, match=f"no send to rank {NEXT}"):
            plan.sends.start(NEXT)
        with pytest.raises(ValueError, match="the ranks are 0 to"):
            plan.sends.resize(N, 1)
        with pytest.raises(TypeError, match="use resize"):
            plan.sends.set(0, 5)
    with pytest.raises(dpm.UsageError, match="closed"):
        plan.start()
    with pytest.raises(ValueError, match="tag must be"):
        dpm.Exchanger(tag=-1 if RANK == 0 else 0)


def test_a_buffer_in_flight_cannot_be_resized_or_freed():
    with ring(b"abc") as plan:
        view = plan.receives.buffer(PREVIOUS)
        plan.start()
        for side, peer in (plan.sends, NEXT), (plan.receives, PREVIOUS):
            assert side.is_active(peer)
            with pytest.raises(dpm.UsageError, match="in flight"):
                side.resize(peer, 9)
            for call in side.clear, side.discover, side.start:
                with pytest.raises(dpm.UsageError, match="in flight"):
                    call()
        with pytest.raises(ValueError, match="does not own its data"):
            view.resize(100, refcheck=False)
        plan.wait()
        assert not plan.receives.is_active()
        plan.receives.resize(PREVIOUS, 1 << 20)
    assert bytes(view) == b"abc"


def test_wait_any_with_some_left_out():
    with dpm.Exchanger() as plan:
        for peer in range(N):
            plan.sends.set(peer, bytes([RANK]))
        plan.receives.discover()
        plan.start()
        arrived = list(iter(lambda: plan.receives.wait_any(excluding=[0]), None))
        assert sorted(arrived) == list(range(1, N))
        assert (plan.receives.wait_any(), plan.receives.wait_any()) == (0, None)


@pytest.mark.parametrize("length", [1, 100_000])
@pytest.mark.parametrize("held", [0, 1, 2, 12])
def test_a_continuous_receive_leaves_the_views_that_are_held_alone(held, length):
    views, addresses = collections.deque(maxlen=held), set()
    with ring(np.zeros(length), continuous=True) as plan:
        for step in range(12):
            plan.sends.buffer(NEXT).view(float)[:] = step
            plan.start()
            plan.wait()
            views.append((step, plan.receives.buffer(PREVIOUS).view(float)))
            addresses.add(plan.receives.buffer(PREVIOUS).ctypes.data)
            assert all((view == sent).all() for sent, view in views)
    assert all((view == sent).all() for sent, view in views)
    assert held > 1 or len(addresses) == 2 + held


def test_continuous_receives_fill_a_second_buffer():
    with ring(b"\0", continuous=True) as plan:
        plan.receives.start()
        for number in range(1, 20):
            before = plan.receives.buffer(PREVIOUS)
            plan.sends.set(NEXT, bytes([number]))
            plan.sends.start()
            plan.sends.wait()
            WORLD.Barrier()
            assert before[0] == number - 1
            plan.receives.wait(PREVIOUS)
            assert plan.receives.buffer(PREVIOUS)[0] == number
            assert plan.receives.is_active(PREVIOUS)


@pytest.mark.parametrize("size", [1, 1 << 20])
@pytest.mark.parametrize("receiving", [False, True])
def test_after_cancelling_together_nothing_old_arrives(size, receiving):
    with ring(b"\1" * size) as plan:
        plan.receives.start()
        plan.receives.cancel(PREVIOUS)
        assert not plan.receives.is_active()
        plan.sends.start()
        plan.sends.cancel()
        plan.sends.start(NEXT)
        if receiving:
            plan.receives.start()
        plan.cancel()
        plan.sends.buffer(NEXT)[:] = 2
        plan.start()
        plan.wait()
        assert (plan.receives.buffer(PREVIOUS) == 2).all()


def test_exchangers_never_meet():
    with ring(b"a") as first, ring(b"b") as second:
        first.sends.start()
        second.start()
        second.wait()
        first.receives.start()
        first.wait()
        assert [bytes(p.receives.buffer(PREVIOUS)) for p in (first, second)] == [b"a", b"b"]


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("changed", ["sends", "receives"])
@pytest.mark.parametrize(
    ("sent", "expected"), [(2, 3), (4, 3), (1, 0), (0, 1), (1 << 20, 100), (100, 1 << 20)]
)
def test_a_message_of_the_wrong_size_raises_and_writes_nothing(sent, expected, changed, continuous):
    with ring(bytes(expected if changed == "sends" else sent), continuous=continuous) as plan:
        plan.sends.set(NEXT, b"\1" * sent)
        plan.receives.set(PREVIOUS, b"\2" * expected)
        word = "more" if sent > expected else "fewer"
        for _ in range(2):
            plan.start()
            plan.sends.wait()
            WORLD.Barrier()
            with pytest.raises(ValueError, match=f"sent {word} than the {expected} bytes"):
                plan.receives.wait()
            assert bytes(plan.receives.buffer(PREVIOUS)) == b"\2" * expected
        plan.receives.discover()
        plan.start()
        plan.wait()
        assert bytes(plan.receives.buffer(PREVIOUS)) == b"\1" * sent


SIZES = st.sampled_from([0, 1, 100, 200_000])
INTERLUDES = st.sampled_from(["receive", "backlog", "discover", "cancel"])


@together(st.lists(st.tuples(SIZES, st.none() | SIZES, INTERLUDES), max_size=8), examples=60)
def test_messages_keep_their_order_however_their_sizes_change(rounds):
    with dpm.Exchanger() as plan:
        backlog = []
        for number, (sent, expected, then) in enumerate([*rounds, (1, None, "receive")], 1):
            data = bytes([number]) * sent
            plan.sends.set(NEXT, data)
            plan.sends.start()
            plan.sends.cancel()
            backlog.append((data, sent if expected is None else expected))
            if then == "discover":
                plan.receives.discover()
            if then == "cancel":
                plan.cancel()
                backlog.clear()
            while then == "receive" and backlog:
                data, size = backlog.pop(0)
                plan.receives.set(PREVIOUS, bytes(size))
                plan.receives.start()
                if size == len(data):
                    assert plan.receives.wait_any() == PREVIOUS
                else:
                    data = bytes(size)
                    with pytest.raises(ValueError, match=f"than the {size} bytes"):
                        plan.receives.wait_any()
                assert bytes(plan.receives.buffer(PREVIOUS)) == data


def test_a_send_of_a_new_size_ends_while_its_receiver_waits_elsewhere():
    with dpm.Exchanger() as plan:
        plan.sends.set(NEXT, b"\1" * 2**20)
        plan.receives.resize(PREVIOUS, 2**20)
        view = plan.sends.buffer(NEXT)
        plan.receives.start()
        for sender in range(N):
            if sender == RANK:
                plan.sends.start()
                plan.sends.wait()
                view[:] = 2
            WORLD.Barrier()
        plan.wait()
        assert (plan.receives.buffer(PREVIOUS) == 1).all()
        plan.start()
        plan.wait()
        assert (plan.receives.buffer(PREVIOUS) == 2).all()
