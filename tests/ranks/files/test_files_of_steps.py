"""What the steps read from files, where a resume would repeat them."""

import json
import os
import shutil
import sqlite3
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dpm
import numpy as np
import pytest
from mpi4py import MPI
from support import on_first

GROW = {"size": 1, "schedule": {4: max(MPI.COMM_WORLD.size, 2)}, "result": "all"}
SAVES = {"checkpoint": "saved", "checkpoint_every": 3, "result": "all"}


@pytest.fixture(autouse=True)
def within(folder, monkeypatch):
    monkeypatch.chdir(folder)


def write(name, text):
    on_first(lambda: Path(name).write_text(text))


def write_forcing():
    on_first(lambda: os.mkdir("forcing"))
    for step in range(8):
        write(f"forcing/{step}", "2")


def is_forced(world, *scratch):
    world.scratch(*scratch)
    s = world.state(total=0)
    for step in world.steps(8):
        value = int(Path(f"forcing/{step}").read_text()) if world.rank == world.size - 1 else 0
        s.total += world.comm.allreduce(value)
    return s.total


def test_a_sweep_by_a_file_of_the_steps_does_not_resume_from_another_run():
    write_forcing()
    assert dpm.run(is_forced, **SAVES | GROW) == dpm.run(is_forced, **SAVES) == 16
    write("forcing/1", "3")
    with pytest.raises(dpm.UsageError, match="does not fit this run: the file forcing/1 differs"):
        dpm.run(is_forced, **SAVES)
    assert dpm.run(is_forced, resume="changed", **SAVES) == 16


def test_a_file_that_no_saved_step_has_read_may_be_edited():
    write_forcing()
    assert dpm.run(is_forced, **SAVES) == 16
    write("forcing/7", "3")
    assert dpm.run(is_forced, **SAVES) == 17


def test_scratch_lets_all_in_a_folder_differ():
    write_forcing()
    assert dpm.run(is_forced, "forcing", **SAVES) == 16
    write("forcing/1", "3")
    assert dpm.run(is_forced, "forcing", **SAVES) == 16


def test_an_edit_is_noticed_after_one_that_was_accepted():
    def fn(world):
        s = world.state(total=0)
        for _ in world.steps(world.context):
            s.total += int(Path("rate").read_text())
        return s.total

    write("rate", "2")
    assert dpm.run(fn, context=4, **SAVES) == 8
    on_first(lambda: time.sleep(0.05))  # dates are coarse
    write("rate", "3")
    assert dpm.run(fn, context=8, resume="changed", **SAVES) == 3 * 2 + 5 * 3
    write("rate", "4")
    with pytest.raises(dpm.UsageError, match="the file rate differs"):
        dpm.run(fn, context=8, **SAVES)


def test_a_file_that_steers_the_running_job_is_no_input():
    def fn(world):
        s = world.state(total=0)
        for step in world.steps(8):
            s.total += int(Path("rate").read_text())
            world.comm.Barrier()
            if step == 3 and world.rank == 0:
                assert os.system("printf 30 > rate") == 0
            world.comm.Barrier()
        return s.total

    write("rate", "2")
    assert dpm.run(fn, **SAVES) == dpm.run(fn, **SAVES) == 4 * 2 + 4 * 30


@pytest.mark.parametrize("consume", [os.remove, lambda name: os.rename(name, f"{name}.done")])
def test_steps_that_consume_their_inputs_cannot_be_saved(consume):
    def fn(world):
        for _ in world.steps(8):
            if world.rank == 0 and (waiting := sorted(Path("forcing").glob("?"))):
                assert waiting[0].read_text() == "2"
                consume(waiting[0])

    write_forcing()
    on_first(lambda: time.sleep(0.05))  # dates are coarse
    with pytest.raises(dpm.Error, match="would remove forcing/0 or rename it, and it is an input"):
        dpm.run(fn, **SAVES)
    assert on_first(lambda: len(os.listdir("forcing"))) == 8
    dpm.run(fn, **GROW)
    assert not list(Path("forcing").glob("?"))


def test_a_step_may_consume_what_another_program_makes_for_it():
    def fn(world):
        s, name = world.state(total=0), Path(f"part{world.rank}")
        for step in world.steps(8):
            assert os.system(f"printf {step} > {name}") == 0
            s.total += int(name.read_text())
            name.unlink()
        return s.total

    assert dpm.run(fn, **SAVES) == dpm.run(fn, **SAVES) == 28


def counts(step):
    with open("data.npy", "r+b") as file:
        values = np.load(file)
        file.seek(0)
        np.save(file, values + 1)


def accumulates(step):
    values = np.load("data.npy", mmap_mode="r+")
    values[:] += step


def adds_at_the_end(step):
    with open("data.npy", "r+b") as file:
        file.seek(0, os.SEEK_END)
        file.write(b"more")


def archives(step):
    with zipfile.ZipFile("data.npy", "a") as archive:
        archive.writestr(f"{step}.txt", "text")


def fills_a_map(step):
    values = np.load("data.npy", mmap_mode="r+")
    values[step] = step
    values.flush()
    del values


def fills_a_record(step):
    with open("data.npy", "r+b") as file:
        file.seek(128 + 8 * step)
        np.float64(step).tofile(file)


def calls_in_each_step(world, change):
    for step in world.steps(8):
        if world.rank == 0:
            change(step)


@pytest.mark.parametrize("change", [counts, accumulates, adds_at_the_end, archives])
def test_steps_that_update_a_file_in_place_cannot_be_saved(change):
    on_first(lambda: np.save("data.npy", np.zeros(8)))
    before = Path("data.npy").read_bytes()
    with pytest.raises(dpm.Error, match=r"would change data\.npy in place"):
        dpm.run(calls_in_each_step, change, **SAVES)
    assert Path("data.npy").read_bytes() == before


@pytest.mark.parametrize("change", [fills_a_map, fills_a_record])
def test_steps_may_fill_in_their_parts_of_a_file(change):
    on_first(lambda: np.save("data.npy", np.zeros(8)))
    for _ in range(2):
        dpm.run(calls_in_each_step, change, **SAVES)
    assert on_first(lambda: np.load("data.npy").tolist()) == [*range(8)]


def rewrites(world, target, *scratch):
    world.scratch(*scratch)
    for step in world.steps(8):
        if world.rank == 0:
            seen = json.loads(Path("seen").read_text()) if os.path.exists("seen") else []
            Path(target).write_text(json.dumps(sorted({*seen, step})))
            if target != "seen":
                os.replace(target, "seen")
    world.comm.Barrier()
    return json.loads(Path("seen").read_text())


@pytest.mark.parametrize("target", ["seen", "draft"])
def test_steps_that_keep_their_state_in_a_file_cannot_be_saved(target):
    with pytest.raises(dpm.Error, match=r"would (empty|replace) seen, which the steps read"):
        dpm.run(rewrites, target, **SAVES)
    assert Path("seen").read_text() == "[0]"
    assert dpm.run(rewrites, target, **GROW) == [*range(8)]
    assert dpm.run(rewrites, target, "seen", **SAVES) == [*range(8)]


def test_nor_can_steps_that_pass_a_value_on_by_a_file():
    def fn(world):
        s, name = world.state(total=0), Path(f"note{world.rank}")
        for step in world.steps(8):
            if step % 2:
                s.total += int(name.read_text())
            else:
                name.write_text(str(step))

    with pytest.raises(dpm.Error, match="which the steps read"):
        dpm.run(fn, **SAVES)


def test_a_step_may_keep_a_copy_of_a_file_before_it_writes_that():
    def fn(world):
        for step in world.steps(8):
            if world.rank == 0:
                shutil.copy("last", "before")
                Path("last").write_text(str(step))

    write("last", "")
    for _ in range(2):
        dpm.run(fn, **SAVES)
        assert on_first(lambda: Path("before").read_text()) == "6"


def test_a_step_may_read_and_rewrite_what_it_has_written_itself():
    def fn(world):
        s, name = world.state(total=0), Path(f"work{world.rank}")
        for step in world.steps(8):
            name.write_text(str(step))
            name.write_text(name.read_text() + "0")
            s.total += int(name.read_text())
        return s.total

    assert dpm.run(fn, **SAVES) == 280


PAIR = {"size": max(MPI.COMM_WORLD.size, 2), **SAVES}


def test_one_member_may_not_rewrite_what_another_has_read():
    def fn(world):
        for _ in world.steps(8):
            count = int(Path("count").read_text()) if world.rank == 1 else 0
            count = world.comm.bcast(count, root=1)
            if world.rank == 0:
                Path("count").write_text(str(count + 1))
            world.comm.Barrier()

    write("count", "0")
    with pytest.raises(dpm.Error, match="would empty count, which the steps read"):
        dpm.run(fn, **PAIR)
    assert not list(Path().glob("saved/dpm-*"))


def test_one_member_may_hand_a_file_to_another_within_a_step():
    def fn(world):
        s = world.state(total=0)
        for step in world.steps(8):
            if world.rank == 0:
                Path("note").write_text(str(step))
            world.comm.Barrier()
            s.total += world.comm.allreduce(int(Path("note").read_text()) * (world.rank == 1))
        return s.total

    assert dpm.run(fn, **PAIR) == dpm.run(fn, **PAIR) == 28


def test_a_step_may_not_consume_what_the_step_before_has_left():
    def fn(world):
        for step in world.steps(8):
            if world.rank == 0:
                if (last := Path(f"field{step - 1}")).exists():
                    assert last.read_text() == "1"
                    last.unlink()
                Path(f"field{step}").write_text("1")

    with pytest.raises(dpm.Error, match="would remove field0 or rename it"):
        dpm.run(fn, **SAVES)
    assert Path("field0").exists()


def accumulates_in_a_map(world):
    values = np.load("data.npy", mmap_mode="r+")
    for step in world.steps(8):
        if world.rank == 0:
            values[:] += step


def counts_in_an_open_file(world):
    with open("data.npy", "r+b") as file:
        for _ in world.steps(8):
            if world.rank == 0:
                file.seek(128)
                count = file.read(1)[0]
                file.seek(128)
                file.write(bytes([count + 1]))


@pytest.mark.parametrize("fn", [accumulates_in_a_map, counts_in_an_open_file])
def test_steps_that_update_a_file_which_the_set_up_has_opened_are_not_saved(fn):
    on_first(lambda: np.save("data.npy", np.zeros(8)))
    with pytest.raises(dpm.Error, match=r"the steps have changed data\.npy in place"):
        dpm.run(fn, **SAVES)
    assert not list(Path().glob("saved/dpm-*"))


def test_steps_may_fill_in_or_only_read_a_map_that_the_set_up_has_opened():
    def fn(world):
        frames = np.load("frames.npy", mmap_mode="r+")
        table = np.memmap("table", dtype=float)
        for step in world.steps(8):
            if world.rank == 0:
                frames[step] = table[step]
        world.comm.Barrier()
        return frames.tolist()

    on_first(lambda: (np.save("frames.npy", np.zeros(8)), np.arange(8.0).tofile("table")))
    on_first(lambda: time.sleep(0.05))  # dates are coarse
    assert dpm.run(fn, **SAVES) == dpm.run(fn, **SAVES) == [*range(8)]
    on_first(lambda: np.ones(8).tofile("table"))
    with pytest.raises(dpm.UsageError, match="the file table differs"):
        dpm.run(fn, **SAVES)


def queries(world, statement, *scratch):
    world.scratch(*scratch)
    database = sqlite3.connect("results.db")
    for _ in world.steps(8):
        if world.rank == 0:
            database.execute(statement).fetchall()
            database.commit()
    database.close()
    return True


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_steps_that_change_a_database_are_not_saved(journal):
    def create():
        database = sqlite3.connect("results.db")
        database.executescript(f"pragma journal_mode={journal}; create table rows (value)")
        database.close()

    on_first(create)
    insert = "insert into rows values (1)"
    with pytest.raises(dpm.Error, match=r"the steps have changed results\.db in place"):
        dpm.run(queries, insert, **SAVES)
    assert dpm.run(queries, "select * from rows", **SAVES)
    assert dpm.run(queries, insert, "results.db", **SAVES | {"checkpoint": "other"})


def test_the_names_in_a_folder_that_the_steps_go_through_are_an_input():
    def fn(world):
        s = world.state(total=0)
        for step in world.steps(8):
            s.total += int(sorted(Path("forcing").glob("*"))[step].read_text())
        return s.total

    write_forcing()
    on_first(lambda: time.sleep(0.05))  # dates are coarse
    assert dpm.run(fn, **SAVES) == dpm.run(fn, **SAVES) == 16
    write("forcing/00", "5")
    with pytest.raises(dpm.UsageError, match="the list of files in forcing differs"):
        dpm.run(fn, **SAVES)


def test_a_file_that_a_thread_reads_ahead_is_an_input():
    def fn(world):
        s = world.state(total=0)
        for step in world.steps(8):
            with ThreadPoolExecutor(1) as pool:
                s.total += int(pool.submit(np.loadtxt, f"forcing/{step}").result())
        return s.total

    write_forcing()
    assert dpm.run(fn, **SAVES) == 16
    write("forcing/1", "3")
    with pytest.raises(dpm.UsageError, match="the file forcing/1 differs"):
        dpm.run(fn, **SAVES)
