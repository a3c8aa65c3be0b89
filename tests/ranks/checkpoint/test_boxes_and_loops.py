"""What format 2 has added: boxes and nested positions."""

import contextlib
import json
import os
import shutil
import signal
import tempfile
import time
from pathlib import Path

import dpm
import manifests
import numpy as np
import pytest
from hypothesis import strategies as st
from medley import INNER, OUTER, answer, medley
from mpi4py import MPI
from support import ROOT, on_first, together
from tilings import box_of, cuts

WORLD = MPI.COMM_WORLD
SAMPLES = {version: ROOT / f"tests/checkpoint-v{version}" for version in (2, 3)}


def run(fn, *args, folder, every=1, **options):
    return dpm.run(fn, *args, checkpoint=folder, checkpoint_every=every, result="all", **options)


def newest_manifest(folder):
    return on_first(lambda: manifests.read(max(folder.glob("dpm-??????"))))


def save_and_stop_at_the_context(world, number):
    if number == world.context:
        os.kill(os.getpid(), signal.SIGUSR1)


@pytest.mark.parametrize("number", range(OUTER * INNER - 4))
def test_a_run_that_stops_anywhere_resumes_at_another_size(folder, number):
    def each_step(world, number):
        time.sleep(0.011)  # so that there is a vote at each step
        save_and_stop_at_the_context(world, number)

    with pytest.raises(SystemExit, match="75"):
        run(medley, each_step, folder=folder, every=None, context=number)
    size = [1, WORLD.size, max(WORLD.size - 1, 1)][number % 3]
    assert run(medley, each_step, folder=folder, every=None, size=size) == answer()


@pytest.mark.parametrize(
    ("outer", "inner", "position"), [(7, 5, (6, None)), (2, 5, (2, 3)), (3, 2, (3, 0))]
)
def test_the_interval_counts_the_outermost_loop_that_is_longer(folder, outer, inner, position):
    def fn(world):
        count = world.tally("count")
        for _ in world.steps(outer):
            for _ in world.steps(inner, name="inner"):
                count.add(world.rank == 0)
        return count.total()

    assert run(fn, folder=folder, every=3) == outer * inner
    main = newest_manifest(folder)["loops"]["main"]
    assert (main["next_step"], main["inner"].get("inner", {}).get("next_step")) == position
    assert run(fn, folder=folder, every=3, size=1) == outer * inner


def read_with_numpy_alone(folder, name):
    array = json.loads((folder / "manifest.json").read_text())["arrays"][name]
    whole = np.empty(array["shape"], array["dtype"])
    for part in array["parts"]:
        box = [slice(None)] * whole.ndim
        for axis, *ends in zip(
            *np.atleast_1d(array["axis"], part["start"], part["stop"]), strict=True
        ):
            box[axis] = slice(*ends)
        whole[tuple(box)] = np.load(folder / part["file"])
    return whole


LAYOUTS = st.tuples(cuts() | st.sampled_from([0, (0,), (-1,)]), st.integers(1, WORLD.size))


@together(
    st.tuples(st.lists(st.integers(2, 5), min_size=1, max_size=3), st.booleans(), LAYOUTS, LAYOUTS),
    50,
)
def test_any_boxes_come_back_in_any_others_with_their_outer_ghosts(example):
    shape, periodic, *layouts = example
    inner = np.arange(np.prod(shape)).reshape(shape)
    padded = (
        np.pad(inner, 1, "wrap") if periodic else np.pad(inner, 1, "linear_ramp", end_values=-9)
    )

    def fn(world):
        plan = world.context
        layout = {"axis": plan}
        if isinstance(plan, list):
            layout = {"box": box_of(shape, plan, world.size, world.rank)}
        u = world.array("u", shape, int, halo=1, periodic=periodic, **layout)
        widths = (np.subtract(u.padded.shape, u.local.shape) // 2).tolist()
        own = padded[
            tuple(
                slice(s.start + 1 - w, s.stop + 1 + w) for s, w in zip(u.box, widths, strict=True)
            )
        ]
        if world.generation == 0:
            u.padded = own
        list(world.steps(2))
        # A first layout with one split axis has not all of the outer ghosts.
        is_complete = periodic or isinstance(layouts[0][0], list)
        assert np.array_equal(u.local, inner[u.box])
        assert not (is_complete and u.local.size) or np.array_equal(u.padded, own)
        return world.generation

    path = Path(on_first(tempfile.mkdtemp))
    try:
        assert [run(fn, folder=path, context=plan, size=size) for plan, size in layouts] == [0, 1]
        assert np.array_equal(read_with_numpy_alone(path / "dpm-000001", "u"), inner)
    finally:
        on_first(lambda: shutil.rmtree(path))


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_checkpoint_opens_whole(folder, version):
    on_first(lambda: shutil.copytree(SAMPLES[version], folder, dirs_exist_ok=True))
    assert newest_manifest(folder)["inner"] == ["inner"]
    assert run(medley, folder=folder, every=None) == answer()


@pytest.mark.parametrize(
    ("place", "value"),
    [
        (("inner",), ["other"]),
        (("loops", "main", "inner", "inner", "next_step"), -1),
        (("arrays", "v", "parts", 1, "start"), [0, 1]),
        (("arrays", "v", "parts", 1, "stop"), 6),
        (("arrays", "u", "axis"), [0, 0]),
        (("arrays", "u", "halo"), [1, 2]),
        (("arrays", "u", "periodic"), [False, False]),
        (("arrays", "u", "ghosts"), []),
    ],
)
@pytest.mark.parametrize("version", [2, 3])
def test_boxes_and_positions_that_are_at_odds_count_as_damage(folder, place, value, version):
    def spoil():
        shutil.copytree(SAMPLES[version], folder, dirs_exist_ok=True)
        holder = manifest = manifests.read(folder / "dpm-000001")
        for key in place[:-1]:
            holder = holder[key]
        holder[place[-1]] = value
        manifests.write(folder / "dpm-000001", manifest, is_old=version < 3)

    on_first(spoil)
    with pytest.raises(dpm.UsageError, match=r"is damaged: .*manifest\.json.*None is left"):
        run(medley, folder=folder)


class Solver:
    def copies_plainly(self, world):
        self.kept = world.array("u", 4)
        try:
            list(world.steps(4))
        finally:
            self.kept.local[...] = 1

    def copy_in(self, values):
        np.copyto(self.kept.local, values)

    def copies_in_a_method(self, world):
        self.kept = world.array("u", 4)
        try:
            list(world.steps(4))
        finally:
            self.copy_in(1)

    def copies_by_a_call(self, world):
        kept = world.array("u", 4)
        with contextlib.ExitStack() as undo:
            undo.callback(np.add, kept.local, 1, kept.local)
            list(world.steps(4))

    def only_reads(self, world):
        kept, sums = world.array("u", 4), {}
        try:
            list(world.steps(4))
        finally:
            sums["u"] = kept.local.sum()


@pytest.mark.parametrize("method", ["copies_plainly", "copies_in_a_method", "copies_by_a_call"])
def test_a_finally_that_changes_data_is_refused_if_the_job_saves(folder, method):
    dpm.run(getattr(Solver(), method))
    with pytest.raises(dpm.UsageError, match=r"`finally`.* changes array 'u'.*before_save"):
        run(getattr(Solver(), method), folder=folder)


def test_a_finally_may_read_data(folder):
    run(Solver().only_reads, folder=folder, schedule={2: WORLD.size + 1})
    assert list(folder.glob("dpm-*"))
