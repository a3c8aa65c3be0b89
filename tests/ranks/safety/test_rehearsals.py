"""A rehearsal of the set-up leaves no trace, and is made only where it can tell something."""

import contextlib
import logging
import os
import random
import threading
from types import SimpleNamespace

import dpm
import numpy as np
import pytest
from changes import SIZE, total
from support import count_communicators, on_first

SETTINGS = {"entries": 0, "table": np.zeros(3), "names": []}


def saving(fn, folder, **options):
    return dpm.run(fn, checkpoint=folder / "saved", checkpoint_every=4, result="all", **options)


def count_entries(world):
    world.context.append(world.generation)  # dpm never looks into the context


def test_a_plain_set_up_is_not_rehearsed(folder):
    def fn(world):
        count_entries(world)
        u = world.array("u", 8, halo=1)
        work = np.empty_like(u.local)
        for _ in world.steps(10):
            work[:] = u.local + 1
            u.local = work

    saving(fn, folder, context=(entries := []))
    assert entries == [0]


def test_a_set_up_that_only_might_differ_is_rehearsed_until_the_data_has_changed(folder):
    def fn(world):
        count_entries(world)
        world.keep("clock", clock := SimpleNamespace(t=0), "t")
        for step in world.steps(40):
            clock.t += step > 2

    saving(fn, folder, context=(entries := []))
    assert entries == [0, 1, 1]  # before steps 2 and 4


@pytest.mark.parametrize("is_kept", [False, True])
def test_no_save_goes_unchecked_though_the_data_changes_late(is_kept, folder):
    def fn(world):
        s = SimpleNamespace(t=0) if is_kept else world.state(t=0)
        if is_kept:
            world.keep("clock", s, "t")
        first = s.t
        for step in world.steps(100):
            s.t += step > 70
        return s.t - first

    with pytest.raises(dpm.UsageError, match="`first`"):
        saving(fn, folder)
    assert on_first(lambda: max(folder.glob("saved/dpm-*")).name) == f"dpm-{68 // 4:06}"


def test_a_lock_round_the_loop_is_refused_and_not_waited_for(folder):
    def fn(world):
        steps, lock = world.state(steps=10).steps, world.cached("lock", threading.Lock)
        with lock:
            for _ in world.steps(steps):
                pass

    with pytest.raises(dpm.UsageError, match="holds a lock"):
        saving(fn, folder)


def test_it_leaves_cached_values_and_the_present_figure_as_they_were(folder):
    def fn(world):
        from matplotlib import pyplot

        sums = world.cached("sums", lambda: np.empty(1))
        sums[:], figure = 0, pyplot.figure()
        for _ in world.steps(world.state(steps=10).steps):
            sums += 1
        facts = sums[0], pyplot.gcf() is figure, len(pyplot.get_fignums())
        pyplot.close("all")
        return facts

    assert saving(fn, folder) == (10, True, 1)


class Model:
    def __init__(self):
        self.counts, self.stream = np.zeros(2), np.random.default_rng(1)

    def run(self, world):
        self.counts[:] = 0
        world.keep("model", self, "counts")
        self.u = world.array("u", 8)
        self.stream.random(), np.random.random(), random.random()
        SETTINGS["entries"] += 1
        SETTINGS["table"] += 1
        SETTINGS["names"].append("entry")
        print("set up")
        logging.getLogger("model").warning("set up")
        for _ in world.steps(10):
            self.counts += 1
            self.u.local += 1
        return self.counts.tolist(), total(world, self.u.local)


def test_it_leaves_objects_generators_and_output_as_they_were(folder, capsys, caplog):
    model, before = Model(), count_communicators()
    np.random.seed(1), random.seed(1)
    assert saving(model.run, folder) == ([10, 10], 80)
    assert (SETTINGS["entries"], SETTINGS["table"][0], SETTINGS["names"]) == (1, 1, ["entry"])
    assert model.stream.random() == np.random.default_rng(1).random(2)[1]
    assert np.random.random() == np.random.RandomState(1).random(2)[1]
    assert random.random() == [it.random() for it in [random.Random(1)] * 2][1]
    assert (capsys.readouterr().out, caplog.messages) == ("set up\n", ["set up"])
    assert count_communicators() == before


def test_it_leaves_files_as_they_were(folder, monkeypatch):
    def fn(world):
        steps = world.state(steps=10).steps
        if world.rank == 0:
            with open("settings.txt", "w") as file:
                file.write("alike each time")
            with open("entries.txt", "a") as file:
                file.write("entry")
            open(f"generation-{world.generation}.txt", "x").close()
        for _ in world.steps(steps):
            pass

    monkeypatch.chdir(folder)
    saving(fn, folder)
    files = on_first(lambda: {path.name: path.read_text() for path in folder.glob("*.txt*")})
    assert files == {
        "settings.txt": "alike each time",
        "entries.txt": "entry",
        "generation-0.txt": "",
    }


@pytest.mark.parametrize("others_wait", [False, True])
def test_a_set_up_that_cannot_run_again_is_refused_in_the_first_steps(others_wait, folder):
    def fn(world):
        steps = world.state(steps=10**9).steps
        if world.rank == 0:
            os.mkdir(folder / "output")
        if others_wait:
            world.tally("t").total()
        for _ in world.steps(steps):
            pass

    with pytest.raises(dpm.UsageError, match=r"(?s)before the loop failed.*FileExistsError"):
        saving(fn, folder)


class File:
    """As h5py's, it empties a file where Python does not hear of it."""

    def __init__(self, path, mode):
        self.path = path

    def __enter__(self):
        return os.system(f": > {self.path}")

    def __exit__(self, *error):
        pass


def test_a_file_that_a_library_creates_in_the_set_up_is_refused_before_any_rehearsal(folder):
    path = str(folder / "frames.h5")

    def fn(world):
        steps = world.state(steps=10).steps
        with File(path, "w"):
            world.comm.Barrier()
        for step in world.steps(steps):
            os.system(f"echo {step} >> {path}")

    with pytest.raises(dpm.UsageError, match=r"`File\(path, 'w'\)`.*would empty a file"):
        saving(fn, folder)
    assert on_first(lambda: open(path).read()) == "0\n" * SIZE  # noqa: SIM115


def test_a_refusal_stands_though_the_function_catches_it(folder):
    def fn(world):
        count = 0
        try:
            for _ in world.steps(10):
                count += 1
        except Exception:
            print("going on with what there is")
        return count

    with pytest.raises(dpm.UsageError, match="`count`"):
        saving(fn, folder)
    assert on_first(lambda: list(folder.glob("saved/dpm-*"))) == []


def test_a_refusal_comes_long_before_a_scheduled_resize():
    def fn(world):
        count = 0
        for _ in world.steps():
            count += 1
            assert count < 3

    with pytest.raises(dpm.UsageError, match="`count`"):
        dpm.run(fn, schedule={10**9: SIZE + 1})


def test_scratch_takes_names():
    with pytest.raises(TypeError, match="each name of scratch must be a string"):
        dpm.run(lambda world: world.scratch({}))


def with_a_header(world, mode, is_guarded):
    if world.rank == 0 and not (is_guarded and os.path.exists("table")):
        with open("table", mode) as file:
            print("header", file=file)
    for step in world.steps(6):
        if world.rank == 0:
            with open("table", "a") as file:
                print(step, file=file)


@pytest.mark.parametrize("mode", "wa")
def test_a_header_is_written_once_or_refused(mode, folder, monkeypatch):
    monkeypatch.chdir(folder)
    options = {"size": 1, "schedule": {3: 2}}
    dpm.run(with_a_header, mode, True, **options)
    assert on_first((folder / "table").read_text).split() == ["header", *"012345"]
    on_first((folder / "table").unlink)
    with pytest.raises(dpm.UsageError, match=r"table.*world\.open"):
        dpm.run(with_a_header, mode, False, **options)
    assert on_first((folder / "table").read_text).startswith("header\n0\n")


def test_a_new_folder_for_each_entry_is_refused(folder):
    def fn(world):
        output = world.comm.bcast(f"{folder}/run{len(list(folder.glob('run*')))}")
        os.makedirs(output, exist_ok=True)
        for step in world.steps(6):
            np.save(f"{output}/{world.rank}-{step}", step)

    with pytest.raises(dpm.UsageError, match="`output`"):
        saving(fn, folder)


@pytest.mark.parametrize("layout", ["even", "box", "buffer"])
def test_a_set_up_that_writes_an_array_does_not_reach_the_real_one(layout, folder):
    def fn(world):
        box = None if layout == "even" else slice(world.rank, world.rank + 1)
        buffer = world.cached("buffer", lambda: np.zeros(1)) if layout == "buffer" else None
        u = world.array("u", world.size, box=box, buffer=buffer)
        u.local[:] = 10
        with contextlib.suppress(dpm.UsageError):
            for _ in world.steps(10):
                u.local += 1
        world.context[:] = u.local

    with pytest.raises(dpm.UsageError, match="changes array 'u'"):
        saving(fn, folder, context=(last := []))
    assert last == [12]
