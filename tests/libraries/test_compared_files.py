"""check_elastic compares the values in the files of libraries, not their bytes."""

import importlib.util

import pytest

SCRIPT = """
    import importlib, sys, dpm, numpy as np, pytest

    def write(world, name, by):
        library, values = importlib.import_module(name), np.array([1, 1 + by * world.generation])
        list(world.steps(2))
        if world.rank == 0 and name == "torch":
            library.save({"u": library.from_numpy(values)}, "out")
        elif world.rank == 0:
            with library.File("out", "w") as file:
                file["u"] = values

    dpm.testing.check_elastic(write, sys.argv[1], 1e-13)
    with pytest.raises(AssertionError, match=r"the file 'out'.*'u'.*\\[1\\] is 1.0 at a fixed"):
        dpm.testing.check_elastic(write, sys.argv[1], 0.5)
"""


@pytest.mark.parametrize("name", ["h5py", "torch"])
def test_rounding_passes_and_a_wrong_value_is_named(launcher, name):
    if not importlib.util.find_spec(name):
        pytest.skip(f"needs {name}")
    launcher.python(SCRIPT, name)
