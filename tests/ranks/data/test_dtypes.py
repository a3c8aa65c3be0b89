"""What a declaration accepts survives, whatever its dtype, and what would be lost is refused."""

import datetime
import shutil
import tempfile

import dpm
import numpy as np
import pytest
from hypothesis import strategies as st
from mpi4py import MPI
from support import together

WORLD = MPI.COMM_WORLD
LENGTH = 5

PLAIN = st.sampled_from(["?", "i1", ">u2", "<i8", ">f8", "f2", ">c8", "S3", ">U2", "V5", ">M8[3s]"])
NAMES = st.lists(st.text("aé温 '\\", max_size=3), unique=True, max_size=3)


@st.composite
def records(draw, inner):
    names = draw(NAMES)
    formats = [draw(inner | st.just(np.dtype("S0"))) for _ in names]
    layout = {"names": names, "formats": formats}
    if draw(st.booleans()):
        layout["titles"] = [
            draw(st.sampled_from([f"t{n}", range(n), n])) for n in range(len(names))
        ]
    if draw(st.booleans()):
        return np.dtype(layout, align=draw(st.booleans()))
    # With gaps, out of order, or overlapping.
    offsets = [draw(st.integers(0, 40)) for _ in names]
    ends = [offset + form.itemsize for offset, form in zip(offsets, formats, strict=True)]
    itemsize = max(ends, default=0) + draw(st.integers(0, 3))
    return np.dtype(layout | {"offsets": offsets, "itemsize": itemsize})


def compound(inner):
    sized = inner.filter(lambda dtype: dtype.itemsize)
    return (
        records(inner)
        | st.builds(lambda dtype, n: np.dtype((dtype, (n,))), sized, st.integers(0, 2))
        | inner.map(lambda dtype: np.dtype(dtype, metadata={"unit": "m"}))
    )


def describe(dtype):
    """All that there is to a dtype: == overlooks metadata and alignment."""
    inner = [describe(dtype[name]) for name in dtype.names or ()]
    inner += [describe(dtype.base)] if dtype.subdtype else []
    return str(dtype), dtype.str, dtype.type, dict(dtype.metadata or {}), inner


def content(array):
    """The bytes of the fields, without the gaps."""
    if array.dtype.names is None:
        return array.shape, array.tobytes()
    return array.shape, [content(array[name]) for name in array.dtype.names]


def sample(dtype):
    array = np.zeros(LENGTH, dtype)
    if array.nbytes:
        raw = array.reshape(-1).view(np.uint8)
        raw[:] = np.random.default_rng(0).integers(0, 2, raw.size)
    return array


def hold_everywhere(world, steps):
    whole = world.once("whole", lambda: sample(world.context))
    state = world.state(whole=whole)
    rows = world.rows("rows", lambda: whole[: LENGTH * (world.rank == 0)])
    items = world.rows("items", lambda: [whole[::-1]] * 2 * (world.rank == 0))
    dtype = world.context if world.generation == 0 else whole.dtype
    shape = LENGTH if world.generation == 0 else whole.shape
    u = whole.itemsize and world.array("u", shape, dtype, halo=1, init=lambda a, b: whole[a:b])
    for _ in world.steps(steps):
        rows.migrate([world.size - 1] * len(rows.local))
        items.migrate([world.size - 1] * len(items.local))
    rows.migrate([0] * len(rows.local))
    items.migrate([0] * len(items.local))
    gathered = u.gather() if u else whole
    arrays = [whole, state.whole]
    arrays += [gathered, rows.local, *(item[::-1] for item in items.local)] * (world.rank == 0)
    return world.comm.allreduce([(describe(array.dtype), content(array)) for array in arrays])


def survives(dtype, sizes):
    wanted = describe(sample(dtype).dtype), content(sample(dtype))
    folder = WORLD.bcast(tempfile.mkdtemp() if WORLD.rank == 0 else None)
    options = {"checkpoint": folder, "checkpoint_every": 2, "result": "all", "context": dtype}
    try:
        for first, second in (sizes, sizes[::-1]):  # the second run resumes
            schedule = {1: second, 3: first}
            found = dpm.run(hold_everywhere, 4, size=first, schedule=schedule, **options)
            assert found == [wanted] * (4 + 2 * first)
    finally:
        WORLD.Barrier()
        shutil.rmtree(folder, ignore_errors=True)


SIZES = st.integers(1, WORLD.size)


@together(st.tuples(st.recursive(PLAIN.map(np.dtype), compound, max_leaves=5), SIZES, SIZES), 100)
def test_any_dtype_survives_resizes_and_a_checkpoint(example):
    survives(example[0], example[1:])


@pytest.mark.parametrize(
    "dtype",
    [
        [(f"column_number_{i}", "f4") for i in range(400)],
        [(f"température_{i}", "i1") for i in range(4000)],
        (np.record, [("a", "i4")]),
        ("i4", [("low", "i2"), ("high", "i2")]),
        (np.dtype(("f4", (2,))), (3,)),
        ">m8[ms]",
        "V0",
    ],
    ids=["wide", "wider", "record", "union", "nested subarray", "swapped time", "no bytes"],
)
def test_a_rare_dtype_survives(dtype):
    survives(np.dtype(dtype), (1, WORLD.size))


class Length(np.ndarray):
    unit = "km"


class Labelled(np.ndarray):
    def __array_finalize__(self, source):
        self.frame = "north"


class Wrapped:
    units = "km"

    def __array__(self, dtype=None, copy=None):
        return np.ones(2)


class Bare(np.ndarray):
    pass


PAIR, MASKED = [("a", "i1"), ("b", "f4")], np.ma.masked_equal([1.0, -999.0], -999.0)
LOSSES = [
    ("f8", MASKED, "their mask"),
    ("f8", list(MASKED), "their mask"),
    (PAIR, np.ma.array(np.zeros(2, PAIR), mask=[(0, 1), (0, 0)]), "their mask"),
    ("f8", np.ones(2).view(Length), "their unit, km"),
    ("f8", Wrapped(), "their unit, km"),
    ("f8", np.ones(2).view(Labelled), "their class, Labelled"),
    ("f8", np.array([1, 2j]), r"2j \(complex128\) does not fit in float64"),
    ("f4", np.array([1, 1e300]), "1e.300"),
    ("f2", np.array([1, 10**5]), "100000"),
    ("i8", [1, 2.5], "2.5"),
    ("i8", np.array([1, np.nan]), "nan"),
    ("i8", np.array([1, 2.0**63]), "does not fit"),
    ("i8", [1, 2**70], "does not fit|too large"),
    ("i1", np.array([1, 300]), "300"),
    ("u8", np.array([1, -1]), "-1"),
    ("i8", np.array([1, 2**63], "u8"), "does not fit"),
    ("?", np.array([1, 2]), "2"),
    ("U3", ["a", "long"], "long"),
    ("S2", np.array([1, 123]), "123"),
    ("V2", np.array([b"abc", b"def"], "V3"), "does not fit"),
    ("M8[D]", np.array([0, 1], "M8[s]"), "00:00:01"),
    ("M8[D]", ["2020-01-01", "2020-01-01T12"], "T12"),
    ("M8[ns]", np.array(["2020", "3000"], "M8[s]"), "3000"),
    ("f8", np.array([1, 2], "m8[s]"), "1 seconds"),
    (PAIR, np.array([(1, 1), (300, 1)], [("a", "i4"), ("b", "f8")]), "300"),
    (PAIR, np.zeros(2, PAIR[::-1]), "by position"),
]
FITS = [
    ("f4", np.array([0.1, np.inf])),
    ("f4", np.arange(2) + 2**40),
    ("u1", np.arange(2)),
    (">i2", np.arange(2)),
    (">f4", np.ones(2)),
    ("i4", np.array([1.0, -2.0])),
    ("?", [0, 1]),
    ("c8", np.array([0.1j, np.nan])),
    ("f8", np.ma.array([1.0, 2.0], mask=False)),
    ("f8", np.ones(2).view(Bare)),
    ("f8", [None, 2**70]),
    ("f8", [None, np.inf]),
    ("f8", ["1.5", "inf"]),
    ("u8", [1, 2**63]),
    ("U3", np.array(["a", "abc"], "U9")),
    ("U3", np.array([b"a", b"abc"])),
    ("U3", np.arange(2)),
    ("M8[D]", np.array([86400, "NaT"], "M8[s]")),
    ("M8[s]", ["2020-01-01", "NaT"]),
    ("M8[s]", [datetime.datetime(2020, 1, 1), None]),
    ("m8[s]", np.arange(2)),
    ("m8[s]", [datetime.timedelta(1), datetime.timedelta(seconds=3)]),
    (PAIR, np.rec.fromarrays([[1, 2], [0.1, 0.2]])),
    (PAIR, np.zeros(2)),
]
if hasattr(np, "strings"):
    STRINGS = np.dtypes.StringDType()
    LOSSES.append(("U3", np.array(["a", "long"], STRINGS), "long"))
    FITS.append(("U3", np.array(["a", "abc"], STRINGS)))


@pytest.mark.filterwarnings("ignore:.*masked element")
@pytest.mark.parametrize(("dtype", "values", "words"), LOSSES)
def test_what_would_be_lost_is_refused_and_nothing_is_written(dtype, values, words):
    def fn(world):
        def init(start, stop):
            return values if world.rank == world.size - 1 else np.zeros(2, dtype)

        with pytest.raises((TypeError, ValueError), match=f"array 'u' .*({words})"):
            world.array("u", 2 * world.size, dtype, init=init)
        u = world.array("u", 2 * world.size, dtype)
        for view in ("local", "padded"):
            with pytest.raises((TypeError, ValueError), match=words):
                setattr(u, view, values)
        assert not any(u.local.tobytes())

    dpm.run(fn)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("dtype", "values"), FITS)
def test_what_fits_is_converted_as_numpy_would(dtype, values):
    wanted = np.zeros(2, dtype)
    wanted[...] = values

    def fn(world):
        u = world.array("u", 2 * world.size, dtype, init=lambda start, stop: values)
        v = world.array("v", 2 * world.size, dtype)
        v.local = values
        return u.local.tobytes(), v.local.tobytes()

    assert dpm.run(fn, result="all") == (wanted.tobytes(),) * 2


@pytest.mark.filterwarnings("error")
def test_scalars_and_tuples_can_be_assigned():
    def fn(world):
        u, v = (
            world.array("u", world.size, "f4"),
            world.array("v", world.size, [*PAIR, ("c", "i2", 2)]),
        )
        u.local, v.local = 2 + 0j, [(1, 0.5, (2, 3))]
        for lossy in ([(1.5, 0, (0, 0))], (0, 0, (0, 10**5)), 0.5):
            with pytest.raises(ValueError, match="would lose information"):
                v.local = lossy
        return u.local.tolist(), [v.local[name].tolist() for name in "abc"]

    assert dpm.run(fn, result="all") == ([2], [[1], [0.5], [[2, 3]]])


def test_a_dtype_that_cannot_travel_is_refused_as_it_is_declared():
    refused = [(np.dtype("i4", metadata={"x": (i for i in ())}), "cannot be pickled")]
    refused += [(STRINGS, "fixed width")] if hasattr(np, "strings") else []

    def fn(world):
        for dtype, words in refused:
            with pytest.raises(TypeError, match=words):
                world.array("u", 4, dtype)
            with pytest.raises(TypeError, match=words):
                world.rows("r", lambda dtype=dtype: np.zeros(1, dtype))

    dpm.run(fn)
