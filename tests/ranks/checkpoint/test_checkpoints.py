"""Saving and resuming. tests/jobs/checkpoint has kills, signals and full disks."""

import contextlib
import copy
import fcntl
import io
import json
import pickle
import re
import shutil
import sys
import tempfile
import zlib
from argparse import Namespace
from functools import partial
from pathlib import Path

import dpm
import manifests
import numpy as np
import pytest
from hypothesis import strategies as st
from mixture import answer, mixture
from mpi4py import MPI
from support import ROOT, on_first, together

WORLD = MPI.COMM_WORLD


def saved(folder):
    return on_first(lambda: sorted(path.name for path in folder.iterdir()))


def logged(world, steps):
    first = []
    world.scratch("first")
    result = mixture(world, steps, lambda world, step: first or first.append(step))
    return result, first[0], [(c.step, c.old_size, c.new_size) for c in world.history]


def run(folder, steps=10, every=4, fn=logged, **options):
    return dpm.run(fn, steps, checkpoint=folder, checkpoint_every=every, result="all", **options)


def test_a_run_resumes_at_any_size_with_the_same_answer(folder):
    assert run(folder) == (answer(10), 0, [])
    assert saved(folder) == ["dpm-000001", "dpm-000002"]  # steps 4 and 8
    for size in {1, WORLD.size, WORLD.size + 1}:
        assert run(folder, size=size) == (answer(10), 8, [(8, WORLD.size, size)])
    assert saved(folder) == ["dpm-000001", "dpm-000002"]


def test_resizes_before_and_after_a_checkpoint(folder):
    schedule, size = {2: 1, 8: 2, 9: 1}, WORLD.size
    before = [(2, size, 1)] * (size > 1) + [(8, 1, 2)]
    assert run(folder, schedule=schedule)[::2] == (answer(10), [*before, (9, 2, 1)])
    result, _, changes = run(folder, size=2, schedule=schedule)
    assert (result, changes) == (answer(10), [*before, (8, 2, 2), (9, 2, 1)])


@together(
    st.tuples(
        st.lists(st.integers(0, 5), min_size=1, max_size=3),
        st.integers(0, 2),
        st.sampled_from(["f8", ">i2", "U3", "M8[s]", "?", [("a", "i1"), ("é", "f4", 2)]]),
        st.booleans(),
        st.integers(1, WORLD.size),
        st.integers(1, WORLD.size),
    )
)
def test_any_layout_comes_back_whole_and_numpy_alone_can_read_it(example):
    shape, axis, dtype, has_halo, first_size, second_size = example
    axis %= len(shape)
    halo = int(has_halo and shape[axis] > 0)
    whole = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)

    def fn(world, steps):
        assert world.generation == (0 if world.context else 1)
        init = world.context and (lambda start, stop: whole.take(range(start, stop), axis))
        u = world.array("u", shape, dtype, axis, halo, init=init or None)
        rows = world.rows("r", lambda: whole[: len(whole) * (world.rank == 0)])
        list(world.steps(steps))
        return u.gather(), np.concatenate(world.comm.allgather(rows.local), dtype=whole.dtype)

    path = Path(on_first(tempfile.mkdtemp))
    try:
        run(path, 2, 1, fn, size=first_size, context=True)
        for got in run(path, 2, 1, fn, size=second_size):
            assert got.dtype == whole.dtype and np.array_equal(got, whole)
        array = json.loads((path / "dpm-000001/manifest.json").read_text())["arrays"]["u"]
        parts = [np.load(path / "dpm-000001" / part["file"]) for part in array["parts"]]
        assert np.array_equal(np.concatenate(parts, array["axis"]), whole)
    finally:
        on_first(lambda: shutil.rmtree(path))


def flip_last_byte(path):
    path.write_bytes(path.read_bytes()[:-1] + b"\xff")


@pytest.mark.parametrize(
    ("file", "damage", "words"),
    [
        ("array0-0.npy", flip_last_byte, "does not match its checksum"),
        ("values.bin", lambda path: path.write_bytes(b""), "has 0 bytes"),
        (f"rows0-{WORLD.size - 1}.npy", Path.unlink, "cannot be read"),
        ("manifest.json", lambda path: path.write_text("{"), "cannot be read"),
        ("manifest.json", lambda path: path.write_text("[" * 10**6), "cannot be read (Recursion"),
        (
            "manifest.json",
            lambda path: path.write_text(path.read_text().replace('step":8', 'step":9')),
            "does not match its checksum",
        ),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(
    folder, capsys, file, damage, words
):
    run(folder)
    on_first(lambda: damage(folder / "dpm-000002" / file) and None)
    assert run(folder)[:2] == (answer(10), 4)
    if WORLD.rank == 0:
        assert f"dpm-000002 is damaged: {file} {words}" in capsys.readouterr().err
    assert saved(folder) == ["dpm-000001", "dpm-000003"]

    on_first(lambda: [flip_last_byte(path) for path in folder.glob("*/values.bin")])
    with pytest.raises(dpm.UsageError, match=r"dpm-000003 is damaged.*None is left"):
        run(folder)


def places_in(value, path=()):
    keys = value if isinstance(value, dict) else range(len(value) if type(value) is list else 0)
    return [place for key in keys for place in [(*path, key), *places_in(value[key], (*path, key))]]


SAMPLE = ROOT / "tests/checkpoint-v1/dpm-000001"
MANIFEST = json.loads((SAMPLE / "manifest.json").read_text())
UNREAD = {"crc32", "created", "dtype", "call"}  # a changed call is refused as another program's
REMOVED = "(removed)"


@together(
    st.tuples(
        st.sampled_from([place for place in places_in(MANIFEST) if not UNREAD & {*place}]),
        st.sampled_from([REMOVED, "../x", [[]], {"x": None}, 10**400, -(10**400), float("nan")]),
    ),
    examples=120,
)
def test_a_manifest_with_any_wrong_part_counts_as_damaged_despite_its_checksum(example):
    (*parents, key), value = example
    holder = manifest = copy.deepcopy(MANIFEST)
    del manifest["crc32"]
    for parent in parents:
        holder = holder[parent]
    holder[key] = value
    if value == REMOVED:
        del holder[key]
    # Without these it is a sound manifest, of another run.
    if (value == REMOVED and parents in (["history"], ["arrays"], ["rows"], ["loops"])) or (
        value == "../x" and key == "format"
    ):
        return

    def prepare():
        root = Path(tempfile.mkdtemp())
        for name in ("dpm-000001", "dpm-000002"):
            shutil.copytree(SAMPLE, root / name)
        manifests.write(root / "dpm-000002", manifest, is_old=True)
        return root

    root = on_first(prepare)
    try:
        with contextlib.redirect_stderr(io.StringIO()) as said:
            assert run(root)[:2] == (answer(10), 8)
        assert WORLD.rank > 0 or "dpm-000002 is damaged" in said.getvalue()
    finally:
        on_first(lambda: shutil.rmtree(root))


def test_the_directory_is_held_by_a_lock_that_other_nodes_would_see(folder):
    """That is a record lock on a regular file."""

    def fn(world, steps):
        with (folder / "dpm.lock").open("r+") as file, pytest.raises(BlockingIOError):
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        world.comm.Barrier()

    run(folder, fn=lambda world, steps: fn(world, steps) or fn(world, steps))
    assert saved(folder) == []


def make_old(path):
    """Rewrite one of arrays and rows alone as the first version of dpm would have written it."""
    manifest = manifests.read(path) | {"version": 2, "call": {}}
    (path / "values.pickle").write_bytes(pickle.dumps({"state": {}, "once": {}}))
    for entry in (*manifest["arrays"].values(), *manifest["rows"].values()):
        entry.pop("exact_dtype", None)
        entry["kind"] = "array"
    contents = {it.name: it.read_bytes() for it in path.iterdir() if it.suffix != ".json"}
    sums = {name: {"bytes": len(it), "crc32": zlib.crc32(it)} for name, it in contents.items()}
    manifests.write(path, manifest | {"files": sums}, is_old=True)


def test_old_files_in_fortrans_order_open_whole(folder):
    whole = np.arange(60).reshape(5, 3, 4)

    def fn(world, steps):
        u = world.array("u", whole.shape, int, 2, init=lambda a, b: whole[..., a:b])
        rows = world.rows("r", lambda: whole)
        list(world.steps(steps))
        return world.generation, u.gather(), np.concatenate(world.comm.allgather(rows.local))

    def transpose():
        for path in folder.glob("dpm-000001/*.npy"):
            np.save(path, np.asfortranarray(np.load(path)))
        make_old(folder / "dpm-000001")

    run(folder, 5, fn=fn, size=1)
    on_first(transpose)
    generation, *arrays = run(folder, 5, fn=fn, size=WORLD.size + 1)
    assert generation == 1 and np.array_equal(arrays, [whole] * 2)


def test_a_wide_dtype_opens_from_the_npy_files_alone(folder):
    """The first version of dpm wrote no dtypes into values.pickle."""
    dtype = np.dtype([(f"column_number_{i}", "f4") for i in range(400)])

    def fn(world, steps):
        u, rows = world.array("u", 4, dtype), world.rows("r", lambda: np.zeros(1, dtype))
        for _ in world.steps(steps):
            u.local["column_number_0"] += 1
            rows.local["column_number_9"] += 2
        return world.generation, u.local[0]["column_number_0"], rows.local[0]["column_number_9"]

    assert run(folder, 6, fn=fn) == (0, 6, 12)
    on_first(lambda: make_old(folder / "dpm-000001"))
    assert run(folder, 6, fn=fn) == (1, 6, 12)


def test_nothing_that_dpm_did_not_write_is_deleted(folder):
    run(folder)
    mine = ["notes.txt", "dpm-000001/plot.png", "dpm-000002-copy/manifest.json", "dpm-9/x"]

    def scatter():
        for name in mine:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(name)

    on_first(scatter)
    run(folder, every=1)
    texts = on_first(lambda: [p.read_bytes() for p in folder.rglob("*") if p.is_file()])
    assert {name.encode() for name in mine} <= set(texts)
    assert "dpm-000001" not in saved(folder) and "dpm-000003" in saved(folder)


def take_steps(world, count, name="main"):
    """Return those that this entry has taken."""
    taken = []
    world.scratch("taken")
    for step in world.steps(count, name=name):
        taken.append(step)
    return taken


def solver(world, rate, weights, options):
    shape, names, loop, steps = world.context
    for name in names:
        world.array(name, shape)
    return take_steps(world, steps, loop)


SAME = {"args": (0.5, np.arange(999.0), {"a", "b", "c"}), "context": (8, ["u"], "main", 5)}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"fn": lambda world, *args: None}, "the function was solver, but is now <lambda>"),
        ({"args": (0.25, *SAME["args"][1:])}, "rate was 0.5, but is now 0.25"),
        ({"args": (0.5, np.arange(999.0) % 998, {"a", "b", "c"})}, "weights differs"),
        ({"context": (9, ["u"], "main", 5)}, r"'u' was declared as \(\(8,\).* now as \(\(9,\)"),
        ({"context": (8, ["u", "v"], "main", 5)}, "it has no array 'v'"),
        ({"context": (8, ["u"], "other", 5)}, "it is in the loop 'main'"),
        ({"context": (8, ["u"], "main", 3)}, "at step 4, but loop 'main' has only 3"),
    ],
)
def test_another_programs_checkpoint_is_refused_with_the_difference(folder, change, words):
    def call(args, context, fn=solver):
        options = {"checkpoint": folder, "checkpoint_every": 4, "result": "all"}
        return dpm.run(fn, *args, context=context, **options)

    call(**SAME)
    with pytest.raises(dpm.UsageError, match=f"dpm-000001 does not fit this run: .*{words}"):
        call(**SAME | change)
    assert saved(folder) == ["dpm-000001"]
    assert call(**SAME | {"context": (8, ["u"], "main", 6)}) == [4, 5]  # a longer run is fine


class Model:
    def __init__(self, dt):
        self.dt, self.itself = dt, self

    def run(self, world, *args):
        return take_steps(world, 3)


def closing_over(dt):
    return lambda world: dt and take_steps(world, 3)


@pytest.mark.parametrize(
    ("make", "path"),
    [
        (lambda dt: [Model(0).run, Namespace(out=sys.stdout, dt=dt)], "argument 1.dt"),
        (lambda dt: [Model(0).run, Model(dt).run], "argument 1.__self__.dt"),
        (lambda dt: [Model(dt).run], "self.dt"),
        (lambda dt: [closing_over(dt)], "dt"),
        (lambda dt: [partial(Model(0).run), {"a": [Path("x"), dt]}], "argument 1['a'][1]"),
    ],
)
def test_a_parameter_is_found_wherever_the_call_holds_it(folder, make, path):
    def call(dt):
        return dpm.run(*make(dt), checkpoint=folder, checkpoint_every=2, result="all")

    assert (call(1), call(1)) == ([0, 1, 2], [2])
    with pytest.raises(dpm.UsageError, match=re.escape(f": {path} was 1, but is now 2.")):
        call(2)


def test_short_loops_are_saved_too_and_must_keep_their_lengths(folder):
    def epochs(world, count):
        lengths = []
        world.scratch("lengths")
        for n in range(count):
            lengths.append(len(take_steps(world, world.context, str(n))))
        return lengths

    assert run(folder, 5, 4, epochs, context=3) == [3] * 5
    assert run(folder, 5, 4, epochs, context=3) == [0, 0, 0, 0, 3]
    with pytest.raises(dpm.UsageError, match="its loop '0' had 3 steps, not 2"):
        run(folder, 5, 4, epochs, context=2)


@pytest.mark.parametrize(("sin", "words"), [("swap", "u.swap"), ("stray", "never received")])
def test_what_a_resize_would_refuse_is_not_saved(folder, sin, words):
    def fn(world, steps):
        u, v = world.array("u", 4), world.array("v", 4)
        for step in world.steps(steps):
            if step == 2 and sin == "swap":
                u, v = v, u
            elif step == 3 and sin == "stray":
                world.comm.Isend(b"", 0).Free()

    with pytest.raises(dpm.UsageError, match=words):
        run(folder, fn=fn)
    assert saved(folder) == []


def test_a_version_1_checkpoint_opens_whole(folder):
    on_first(lambda: shutil.copytree(ROOT / "tests/checkpoint-v1", folder, dirs_exist_ok=True))
    assert run(folder) == (answer(10), 8, [(2, 2, 3), (8, 3, WORLD.size)])


def test_a_later_version_is_refused_not_skipped(folder):
    def write_future():
        (folder / "dpm-000007").mkdir()
        manifests.write(folder / "dpm-000007", {"format": "dpm-checkpoint", "version": 4})

    run(folder)
    on_first(write_future)
    with pytest.raises(dpm.UsageError, match=r"version 4.*Upgrade dpm"):
        run(folder)


def test_by_default_it_saves_by_time(folder, monkeypatch):
    def fn(world, steps):
        for step in world.steps():
            if world.comm.bcast(step == steps or any(folder.glob("dpm-000001"))):
                return step

    assert run(folder, 50, None, fn) == 50 and saved(folder) == []
    monkeypatch.setattr("dpm._core.SAVE_SECONDS", 0.01)
    run(folder, None, None, fn)
    assert saved(folder) == ["dpm-000001"]


def test_bad_options_and_data_are_refused_on_every_rank(folder):
    def differing(world, steps):
        world.state(odd=world.rank, unpicklable=world.size > 1 or (i for i in ()))
        list(world.steps(steps))

    on_first((folder / "file").touch)
    for call, kind, words in [
        (lambda: run(None), ValueError, "needs checkpoint="),
        (lambda: run(True), TypeError, "path of a directory"),
        (lambda: run(folder, every=0), ValueError, "at least 1"),
        (lambda: run(folder / "file"), ValueError, "cannot be a directory"),
        (lambda: run(folder, fn=differing), (dpm.UsageError, TypeError), "of world.state"),
    ]:
        with pytest.raises(kind, match=words):
            call()
    assert saved(folder) == ["file"]
