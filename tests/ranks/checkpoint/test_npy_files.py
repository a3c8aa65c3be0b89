"""dpm writes its .npy files itself, and NumPy must read them."""

import warnings

import dpm
import numpy as np
import pytest

METRES = np.dtype("f8", metadata={"unit": "m"})
DTYPES = [
    ">i2",
    "M8[s]",
    METRES,
    [("x", METRES, 2), ("inner", [("y", METRES)]), (("a title", "z"), "u1")],
    np.dtype([("a", "u1"), ("b", "f8")], align=True),
    [("é", "u1"), ("温度", "u1")],
    [(f"a_long_name_of_a_column_{i}", "u1") for i in range(2500)],
]
VIEWS = [np.s_[...], np.s_[:0], np.s_[::-1], np.s_[:1, 1:, ::2], np.s_[2, 1, 1:2]]


def keep(world):
    """Each array has a part on rank 0 alone, in the caller's own strides."""
    for number, array in enumerate(world.context):
        box = tuple(slice(0, n * (world.rank == 0)) for n in array.shape)
        world.array(str(number), array.shape, box=box, buffer=array[box])
    list(world.steps(2))


@pytest.mark.parametrize(("dtype", "length"), [*((it, 5) for it in DTYPES), (">i2", 100_001)])
def test_any_dtype_and_strides_are_written_without_a_warning(folder, dtype, length):
    dtype = np.dtype(dtype)
    whole = np.frombuffer(
        bytearray(np.random.default_rng(1).bytes(12 * length * dtype.itemsize)), dtype
    )
    whole, raw = whole.reshape(3, 4, length), f"V{dtype.itemsize}"
    arrays = [whole.T, *(whole[index] for index in VIEWS)]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        dpm.run(keep, context=arrays, checkpoint=folder, checkpoint_every=1)
    for number, array in enumerate(arrays):
        read = np.load(folder / f"dpm-000001/array{number}-0.npy", "r", allow_pickle=True)
        assert (read.shape, read.dtype) == (array.shape, dtype) and read.offset % 64 == 0
        assert read.view(raw).tobytes() == array.view(raw).tobytes()
