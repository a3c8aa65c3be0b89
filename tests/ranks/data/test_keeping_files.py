"""world.keep_files."""

import gzip
import os
import tempfile
import time

import dpm
import numpy as np
import pytest
from black_box import BlackBox, answer
from mpi4py import MPI

WORLD = MPI.COMM_WORLD
SIZE = WORLD.size
needs_two = pytest.mark.skipif(SIZE < 2, reason="needs two ranks")


@pytest.fixture(autouse=True)
def temporary(folder, monkeypatch):
    """The temporary directory, in which nothing may be left."""
    (made := folder / "tmp").mkdir(exist_ok=True)
    monkeypatch.setattr(tempfile, "tempdir", str(made))
    monkeypatch.chdir(folder)
    yield made
    WORLD.Barrier()
    assert not [*made.iterdir(), *folder.glob(".dpm-*")]
    WORLD.Barrier()


def run(fn, *args, **options):
    return dpm.run(fn, *args, result="all", **options)


def resized(fn, *args):
    return run(fn, *args, schedule={3: 1, 6: SIZE} if SIZE > 1 else {3: 2, 6: 1})


def resumed(fn, *args):
    run(fn, *args, checkpoint="saved", checkpoint_every=5)
    return run(fn, *args, checkpoint="saved", checkpoint_every=5, size=1)


def finish(world, box):
    for _ in world.steps(8):
        box.advance()
    return box.total(), world.generation > 0


def keep_box(world):
    box = BlackBox(world.comm)
    world.keep_files("box", box.save, box.load)
    world.array("box", 3)  # which a manifest must tell from the files
    return finish(world, box)


@pytest.mark.parametrize("changed", [resized, resumed])
def test_each_members_file_reaches_the_next_world(changed):
    assert changed(keep_box) == (answer(8), True)


def describe(folder):
    found = {str(it.relative_to(folder)): it for it in folder.rglob("*")}
    return {
        k: it.is_dir() or (it.read_bytes(), it.stat().st_mode & 0o100) for k, it in found.items()
    }


def test_folders_links_modes_and_odd_names_come_back():
    noise = np.random.default_rng(1).bytes(100_001)
    expected = {"a": True, "a/b": True, "a/b/\udcff é\n": (noise, 0), "empty": True}
    expected |= {"link": (noise, 0), "none": (b"", 0), "tool": (b"x", 0o100)}

    def save(folder):
        if dpm.current_world().rank == 0:
            home = os.getcwd()
            os.chdir(folder)  # as for a library that writes to the working directory
            os.makedirs("a/b"), os.mkdir("empty"), (folder / "none").touch()
            with open("a/b/\udcff é\n", "wb") as file:
                file.write(noise)
            os.symlink(folder / "a/b/\udcff é\n", "link")
            (folder / "tool").write_bytes(b"x"), os.chmod("tool", 0o700)
            os.chdir(home)

    def fn(world):
        found = []
        world.scratch("found")
        world.keep_files("all", save, lambda folder: found.append(describe(folder)))
        for _ in world.steps(8):
            pass
        return found

    assert resumed(fn) == [expected]


@needs_two
def test_a_right_program_is_not_rehearsed_at_every_change():
    def fn(world):
        box, entries = BlackBox(world.comm), world.cached("it", lambda: BlackBox(MPI.COMM_SELF))
        entries.advance()
        world.keep_files("box", box.save, box.load)
        for _ in world.steps(30):
            box.advance()
        return box.total(), entries.time - (world.generation + 1)

    assert run(fn, schedule={at: 1 + at % 2 for at in range(10, 30)}) == (answer(30), 2)


@pytest.mark.parametrize("fault", ["load", "set-up"])
def test_state_that_does_not_come_back_is_refused(fault, monkeypatch):
    monkeypatch.setattr("dpm._data.kinds.saved_files._TICK_SECONDS", 0)

    def fn(world):
        box = BlackBox(world.comm)
        world.keep_files("box", box.save, print if fault == "load" else box.load)
        if fault == "set-up":
            box.reset()
        return finish(world, box)

    with pytest.raises(dpm.UsageError, match=r"keep_files\('box'\) would not restore its state"):
        resumed(fn)


@pytest.mark.parametrize("stamp", [time.time_ns, pytest.param(time.ctime, marks=pytest.mark.slow)])
def test_a_time_stamp_in_the_files_is_no_fault(stamp):
    def fn(world):
        box = BlackBox(world.comm)

        def save(folder):
            box.save(folder)
            (folder / f"{world.rank}.gz").write_bytes(gzip.compress(str(stamp()).encode(), mtime=0))

        world.keep_files("box", save, box.load)
        time.sleep(1.0 * (stamp is time.ctime))
        return finish(world, box)

    assert resumed(fn) == (answer(8), True)


def test_a_save_that_writes_elsewhere_is_refused():
    def fn(world):
        world.keep_files("box", lambda folder: None, print)
        return finish(world, BlackBox(world.comm))

    with pytest.raises(dpm.UsageError, match="has written nothing into the folder"):
        resumed(fn)


def test_no_folder_is_left_after_an_error_on_one_member():
    def fn(world):
        box = BlackBox(world.comm)
        world.keep_files("box", lambda it: box.save(it) or 1 / (SIZE - 1 - world.rank), box.load)
        return finish(world, box)

    with pytest.raises(dpm.MemberError, match="ZeroDivisionError"):
        resumed(fn)


def test_the_folder_of_a_killed_job_is_removed(temporary):
    if WORLD.rank == 0:
        (temporary / f".dpm-files-{os.uname().nodename}@{2**23}-x/ranks").mkdir(parents=True)
    run(keep_box)


def see_apart(folder, monkeypatch):
    """Give a path that leads each member to a folder of its own, as /tmp does on two hosts."""
    (own := folder / f"host{WORLD.rank}").mkdir()
    (own / "tmp").mkdir()
    monkeypatch.chdir(own)
    monkeypatch.setattr(tempfile, "tempdir", "/proc/self/cwd/tmp")
    return own


@needs_two
def test_the_working_directory_serves_if_the_temporary_one_is_not_shared(folder, monkeypatch):
    own = see_apart(folder, monkeypatch)
    assert resized(keep_box) == (answer(8), True)
    assert [it.name for it in own.rglob("*")] == ["tmp"]


@needs_two
def test_without_a_shared_folder_it_is_refused_at_once(folder, monkeypatch):
    own = see_apart(folder, monkeypatch)
    monkeypatch.setattr("dpm._core.working_directory", lambda: "/proc/self/cwd")
    with pytest.raises(dpm.UsageError, match=r"a folder that all members share.* Set TMPDIR"):
        run(keep_box)
    assert [it.name for it in own.rglob("*")] == ["tmp"]


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"load of keep_files\('it'\) must be a function"):
        run(lambda world: world.keep_files("it", print, None))
