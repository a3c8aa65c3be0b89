"""Arrays of any strides arrive whole, however the two ends cut them."""

import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from dpm._handover import streams
from hypothesis import given, settings
from hypothesis import strategies as st

SHAPES = st.sampled_from([(1,), (5, 3), (300_001,), (2, 200_003), (700, 3, 101), (1, 2, 140_000)])
LAYOUTS = st.sampled_from(["C", "F", "padded", "reversed"])


def laid_out(shape, layout):
    if layout == "padded":
        return np.zeros([n + 2 for n in shape])[(slice(1, -1),) * len(shape)]
    return np.zeros(shape)[..., ::-1] if layout == "reversed" else np.zeros(shape, order=layout)


@settings(max_examples=60)
@given(SHAPES, LAYOUTS, LAYOUTS)
def test_what_is_sent_arrives(shape, sender, receiver):
    source, target = laid_out(shape, sender), laid_out(shape, receiver)
    source[...] = np.arange(1, source.size + 1).reshape(shape)
    near, far = socket.socketpair()
    with near, far, ThreadPoolExecutor() as threads:
        sending = threads.submit(streams.send, near.fileno(), source)
        streams.receive(far.fileno(), target)
        sending.result()
        near.close()
        assert np.array_equal(source, target) and far.recv(1) == b""


def test_a_stream_that_breaks_off_is_an_error():
    near, far = socket.socketpair()
    with far, pytest.raises(EOFError, match="before it had passed on all"):
        with near:
            streams.send(near.fileno(), np.ones(3))
        streams.receive(far.fileno(), np.empty(4))
