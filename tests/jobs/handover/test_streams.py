"""Arrays of any strides arrive whole, however the two ends cut them."""

import contextlib
import multiprocessing
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from dpm._handover import streams
from dpm._handover.channels import Channel, EncryptedChannel
from hypothesis import given, settings
from hypothesis import strategies as st

SHAPES = st.sampled_from([(1,), (5, 3), (300_001,), (2, 200_003), (700, 3, 101), (1, 2, 140_000)])
LAYOUTS = st.sampled_from(["C", "F", "padded", "reversed"])


def laid_out(shape, layout):
    if layout == "padded":
        return np.zeros([n + 2 for n in shape])[(slice(1, -1),) * len(shape)]
    return np.zeros(shape)[..., ::-1] if layout == "reversed" else np.zeros(shape, order=layout)


@contextlib.contextmanager
def channels(is_encrypted):
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as threads:
        ends = [stack.enter_context(it) for it in multiprocessing.Pipe()]
        if is_encrypted:
            yield list(threads.map(EncryptedChannel, ends, ["ab" * 32] * 2, [True, False]))
        else:
            yield list(map(Channel, ends))


@settings(max_examples=60)
@given(SHAPES, LAYOUTS, LAYOUTS, st.booleans())
def test_what_is_sent_arrives(shape, sender, receiver, is_encrypted):
    source, target = laid_out(shape, sender), laid_out(shape, receiver)
    source[...] = np.arange(1, source.size + 1).reshape(shape)
    with channels(is_encrypted) as (near, far), ThreadPoolExecutor() as threads:
        sending = threads.submit(streams.send, near, source)
        streams.receive(far, target)
        sending.result()
        near.connection.close()
        assert np.array_equal(source, target) and os.read(far.connection.fileno(), 1) == b""


@pytest.mark.parametrize("is_encrypted", [False, True])
def test_a_stream_that_breaks_off_is_an_error(is_encrypted):
    with channels(is_encrypted) as (near, far):
        streams.send(near, np.ones(3))
        near.connection.close()
        with pytest.raises(EOFError, match="before it had passed on all"):
            streams.receive(far, np.empty(4))


@pytest.mark.parametrize("harm", ["changed", "repeated", "reflected"])
def test_between_hosts_nothing_can_be_read_or_tampered_with(harm):
    with channels(True) as (near, far):
        near.send_pickle(pickle.dumps("a secret"))
        sent = os.read(far.connection.fileno(), 1000)
        assert b"secret" not in sent
        if harm == "repeated":
            os.write(near.connection.fileno(), sent)
            assert far.receive_object() == "a secret"
        sender, receiver = (far, near) if harm == "reflected" else (near, far)
        os.write(sender.connection.fileno(), sent[:-20] + bytes([sent[-20] ^ (harm == "changed")]))
        os.write(sender.connection.fileno(), sent[-19:])
        with pytest.raises(OSError, match="changed on its way"):
            receiver.receive_object()
