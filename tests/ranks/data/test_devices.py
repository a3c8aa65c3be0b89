"""Arrays that live on a device give what they give in NumPy's memory. See also tests/libraries."""

import dpm
import numpy as np
import pytest
import remote
from dpm._base import frameworks


def on_host(array):
    return np.from_dlpack(array, device="cpu")


@pytest.mark.parametrize("window_bytes", [8, 56, 1 << 23])
def test_halos_and_gathers_in_random_layouts(monkeypatch, window_bytes):
    def compare(world):
        random = np.random.default_rng(window_bytes)
        for number in range(25):
            shape = tuple(random.integers(1, 12, random.integers(1, 4)).tolist())
            axis = tuple(random.permutation(len(shape))[: random.integers(1, 4)].tolist())
            layout = {
                "axis": axis,
                "halo": [random.integers(min(shape[it], 3) + 1) for it in axis],
                "periodic": [random.random() < 0.5 for _ in axis],
            }
            plain = world.array(f"plain {number}", shape, **layout)
            buffer = remote.asarray(np.zeros(plain.padded.shape))
            far = world.array(f"far {number}", shape, buffer=buffer, **layout)
            far.padded = plain.padded = world.rng(1).random(plain.padded.shape)
            plain.update_halo()
            far.update_halo()
            assert np.array_equal(on_host(buffer), plain.padded), (shape, layout)
            assert np.array_equal(far.gather(), plain.gather())

    monkeypatch.setattr(frameworks, "WINDOW_BYTES", window_bytes)
    dpm.run(compare)


def test_a_buffer_state_and_rows_go_through_every_change():
    def count(world):
        start, stop = (7 * it // world.size for it in (world.rank, world.rank + 1))
        buffer = remote.asarray(np.arange(start, stop))
        u = world.array("u", 7, box=slice(start, stop), buffer=buffer)
        s = world.state(total=remote.asarray(np.zeros(())))
        rows = world.rows("rows", lambda: remote.asarray(np.arange(start, stop)))
        for _ in world.steps(6):
            buffer += 1
            s.total, rows.local = s.total + 1, rows.local + 1
        assert (on_host(s.total), world.comm.allreduce(on_host(rows.local).sum())) == (6, 63)
        return u.gather()

    dpm.testing.check_elastic(count)
