"""dpm writes its .npy files itself, and NumPy must read them."""

import warnings

import numpy as np
import pytest
from dpm._checkpoint import files
from dpm._data.parts import map_array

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
VIEWS = [np.s_[...], np.s_[:0], np.s_[::-1], np.s_[:1, 1:, ::2], np.s_[2, 1, 1, ...]]


@pytest.mark.parametrize("chunk_bytes", [20, 1 << 23])
@pytest.mark.parametrize("dtype", DTYPES)
def test_any_dtype_and_strides_are_written_without_a_warning(
    tmp_path, monkeypatch, dtype, chunk_bytes
):
    monkeypatch.setattr(files, "_CHUNK_BYTES", chunk_bytes)
    dtype = np.dtype(dtype)
    whole = np.frombuffer(np.random.default_rng(1).bytes(60 * dtype.itemsize), dtype)
    whole, raw = whole.reshape(3, 4, 5), f"V{dtype.itemsize}"
    for number, array in enumerate([whole.T, *(whole[index] for index in VIEWS)]):
        path = tmp_path / f"{number}.npy"
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            files.write(path, array)
        read = map_array(path)
        assert (read.shape, read.dtype) == (array.shape, dtype) and read.offset % 64 == 0
        assert read.view(raw).tobytes() == array.view(raw).tobytes()
