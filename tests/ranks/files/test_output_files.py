"""Output files through resizes and resumes. tests/jobs/files has the script's top level."""

import contextlib
import csv
import functools
import gzip
import logging
import os
import shutil
from pathlib import Path

import dpm
import numpy as np
import pytest
from mpi4py import MPI
from support import on_first

WORLD = MPI.COMM_WORLD
RESIZES = {"size": 1, "schedule": {2: max(WORLD.size, 2), 4: 1}}


@pytest.fixture(autouse=True)
def within(folder, monkeypatch):
    monkeypatch.chdir(folder)


def words_in(name):
    return on_first(lambda: " ".join(Path(name).read_text().split()))


def listing():
    return on_first(lambda: sorted(os.listdir()))


def steps(world, count=6):
    """They fail at the step that the context names."""
    for step in world.steps(count):
        if step == world.context:
            world.comm.Barrier()
            raise RuntimeError("stands for a crash")
        yield step


def resume(fn, *args, **options):
    return dpm.run(fn, *args, checkpoint="saved", checkpoint_every=3, **options)


def crash(fn, *args, at=5):
    with pytest.raises(dpm.MemberError, match="stands for a crash"):
        resume(fn, *args, context=at)


def with_header(world, mode="w"):
    log = world.open("log", mode)
    if world.rank == 0:
        print("header", file=log)
    for step in steps(world):
        if world.rank == 0:
            print(step, file=log)
    if world.rank == 0:
        print("end", file=log)
    return log.name


def test_world_open_empties_once_in_each_job_and_writes_the_header_once():
    for _ in range(2):
        dpm.run(with_header, **RESIZES)
        assert words_in("log") == "header 0 1 2 3 4 5 end"
    dpm.run(with_header, "a", **RESIZES)
    assert words_in("log") == "header 0 1 2 3 4 5 end header 0 1 2 3 4 5 end"
    assert listing() == ["log"]


def test_all_members_may_open_it_and_rank_0_may_leave():
    def fn(world):
        log = world.open("log", buffering=1)
        print(f"first{world.rank}", file=log)
        for step in world.steps(4):
            if world.rank == 0:
                print(step, file=log)
            if step == 1:
                world.remove(0)

    on_first(lambda: Path("log").write_text("stale"))
    dpm.run(fn, size=(size := max(WORLD.size, 2)))
    assert sorted(words_in("log").split()) == [*"0123", *(f"first{it}" for it in range(size))]
    assert listing() == ["log"]


def test_binary_files_with_blocks_and_openings_in_each_step():
    def fn(world):
        if world.rank == 0:
            np.arange(2).tofile(frames := world.open(Path("frames"), "wb"))
        for step in world.steps(6):
            if world.rank == 0:
                np.array([step]).tofile(frames)
                with world.open("table", newline="") as table:
                    csv.writer(table).writerow([step])
        return len(world._entry.owned)

    assert dpm.run(fn, result="all", **RESIZES) <= 3
    assert np.fromfile("frames", int).tolist() == [0, 1, *range(6)]
    assert Path("table").read_bytes() == b"".join(b"%d\r\n" % step for step in range(6))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mode": "r"}, "mode must be one of 'w', .* not 'r'"),
        ({"mode": "w+"}, "only adds to the end"),
        ({"mode": "wb", "encoding": "ascii"}, "binary mode"),
    ],
)
def test_a_bad_mode_costs_no_file(options, words):
    on_first(lambda: Path("log").write_text("kept"))
    with pytest.raises(dpm.MemberError, match=words):
        dpm.run(lambda world: world.open("log", **options))
    assert words_in("log") == "kept"


def appending(world, way):
    log = None
    if way == "held" and world.rank == 0:
        log = world.own(open("log", "a"))  # noqa: SIM115
    for step in steps(world):
        if log:
            print(step, file=log)
        elif way == "opened late" and world.rank == 0 and step > 3:
            print(step, file=world.open("log"), flush=True)
        elif world.rank == world.size - 1 and step > {"each step": -1, "late": 3}.get(way, 9):
            with open("log", "a") as file:
                print(step, file=file)


@pytest.mark.parametrize(
    ("fn", "args", "whole", "cut"),
    [
        (with_header, (), "header 0 1 2 3 4 5 end", "3 4"),
        (appending, ("held",), "old 0 1 2 3 4 5", "3 4"),
        (appending, ("each step",), "old 0 1 2 3 4 5", "3 4"),
        (appending, ("late",), "old 4 5", "4"),
        (appending, ("opened late",), "4 5", None),
    ],
)
def test_a_resume_repeats_no_line_and_keeps_what_it_cuts(fn, args, whole, cut):
    on_first(lambda: Path("log").write_text("old\n"))
    crash(fn, *args)
    resume(fn, *args, size=1)
    assert words_in("log") == whole
    assert [words_in(name) for name in listing() if ".cut-" in name] == [cut] * bool(cut)
    resume(fn, *args)
    assert words_in("log") == whole


def test_a_file_that_no_longer_begins_as_it_did_is_left_alone(capsys):
    crash(appending, "held")
    on_first(lambda: Path("log").write_text("another file altogether\n"))
    resume(appending, "held")
    assert words_in("log") == "another file altogether 3 4 5"
    on_first(lambda: os.remove("log"))
    resume(appending, "held")
    assert ("log has lost lines" in capsys.readouterr().err) == (WORLD.rank == 0)


def test_the_runs_of_a_sweep_may_share_a_file():
    def sweep(at):
        for name in "ab":
            with contextlib.suppress(dpm.MemberError):
                context = at if name == "b" else None
                dpm.run(appending, "held", checkpoint=name, checkpoint_every=3, context=context)

    sweep(5)
    sweep(None)
    assert words_in("log") == "0 1 2 3 4 5 0 1 2 3 4 5"


def test_logging_open_archives_and_appends_after_the_loop_are_not_cut():
    def fn(world):
        if world.rank == 0:
            handler = world.own(logging.FileHandler("log"))
            archive = world.own(gzip.open("steps.gz", "at"))  # noqa: SIM115
        for step in steps(world):
            if world.rank == 0:
                handler.emit(logging.makeLogRecord({"msg": step}))
                print(step, file=archive)
        if world.rank == 0:
            with open("results", "a") as results:
                print("done", file=results)

    crash(fn)
    resume(fn)
    resume(fn)
    assert words_in("log") == "0 1 2 3 4 3 4 5 3 4 5" and words_in("results") == "done done"
    assert gzip.decompress(Path("steps.gz").read_bytes()).split()[-1] == b"5"


def clear_folder():
    shutil.rmtree("out")
    os.mkdir("out")


def replace_log():
    Path("new").write_text("")
    os.replace("new", "out/log")


DESTROYERS = [
    lambda: open("out/log", "w").close(),
    lambda: Path("out/log").unlink(missing_ok=True),
    clear_folder,
    replace_log,
]


def destroying(world, index, is_later_only=False):
    if world.rank == 0 and (world.generation or not is_later_only):
        DESTROYERS[index]()
    for step in steps(world):
        if world.rank == 0:
            with open("out/log", "a") as log:
                print(step, file=log)


@pytest.mark.parametrize("index", range(len(DESTROYERS)))
def test_a_set_up_may_not_destroy_what_the_steps_have_written(index):
    on_first(lambda: os.mkdir("out"))
    dpm.run(destroying, index)
    assert words_in("out/log") == "0 1 2 3 4 5"
    words = r"line \d+ of .*test_output_files.py would (empty|remove|replace).* out.*world\.once"
    with pytest.raises(dpm.UsageError, match=words):
        dpm.run(destroying, index, **RESIZES)
    assert words_in("out/log") in ("0", "0 1")


def test_nor_may_one_that_does_so_only_at_a_resume():
    on_first(lambda: os.mkdir("out"))
    with pytest.raises(dpm.UsageError, match="would empty out/log"):
        with contextlib.suppress(dpm.MemberError):
            resume(destroying, 0, True, context=5)
        resume(destroying, 0, True)
    assert words_in("out/log").startswith("0 1")


def test_a_set_up_may_make_its_own_files_again():
    def fn(world):
        world.once("clear", lambda: world.rank or shutil.rmtree("out", ignore_errors=True))
        os.makedirs("out", exist_ok=True)
        if world.rank == 0:
            Path("out/options").write_text("dt = 1")
            result = world.own(open("out/result", "w"))  # noqa: SIM115
        for epoch in world.steps(2, name="epochs"):
            if world.rank == 0:
                np.save(f"out/start{epoch}.npy", epoch)
            for step in world.steps(5):
                if world.rank == 0:
                    np.save(f"out/frame{epoch}{step}.npy", step)
                    Path("out/progress").write_text(str(step))
        if world.rank == 0:
            print("done", file=result)

    resume(fn, **RESIZES)
    resume(fn)
    assert len(os.listdir("out")) == 15 and words_in("out/result") == "done"


def test_an_entry_knows_of_a_threat_as_soon_as_a_step_has_written():
    def fn(world, way):
        name, files = f"{way}{world.rank}", world._entry.files
        world.once("other", lambda: Path(f"other{world.rank}").write_text("once"))
        opener = {"dpm's": world.open}.get(way, functools.partial(open, mode=way))
        log = world.own(opener(name))
        print("header", file=log)
        for _ in world.steps(1):
            before = files.find_threat()
            print("a line", file=log)
            return files.is_touched, before, files.find_threat()

    assert dpm.run(fn, "dpm's", result="all") == (False, None, None)
    assert dpm.run(fn, "a", result="all") == (True, None, None)
    *known, threat = dpm.run(fn, "w", result="all")
    assert known == [True, None] and "would empty w0 again" in threat


def append(name, word):
    with open(name, "a") as file:
        print(word, file=file)


def test_a_file_that_was_made_after_the_save_gets_its_header_again():
    def fn(world):
        for step in steps(world):
            if world.rank == 0 and step >= 3:
                if not os.path.exists("log"):
                    append("log", "header")
                append("log", step)

    crash(fn)
    resume(fn)
    assert words_in("log") == "header 3 4 5"


def test_a_file_that_is_renamed_after_the_loop_is_whole_after_a_second_run():
    def fn(world):
        for step in steps(world, 8):
            if world.rank == 0:
                append("log.part", step)
        if world.rank == 0:
            os.replace("log.part", "log")

    for _ in range(2):
        resume(fn)
        assert words_in("log") == "0 1 2 3 4 5 6 7"


def test_a_log_that_was_rotated_after_the_save_is_brought_back():
    def fn(world):
        for step in steps(world):
            if world.rank == 0:
                append("log", step)
                if step == 3:
                    os.rename("log", "log.1")

    crash(fn)
    resume(fn)
    assert (words_in("log.1"), words_in("log")) == ("0 1 2 3", "4 5")


def test_a_resume_does_not_continue_a_file_that_the_job_has_removed():
    def fn(world):
        for step in steps(world, 8):
            if world.rank == 0:
                append("parts", step)
        if world.rank == 0:
            Path("whole").write_text(Path("parts").read_text())
            os.remove("parts")

    resume(fn)
    with pytest.raises(dpm.UsageError, match="has removed or rewritten parts since the save"):
        resume(fn)
    assert words_in("whole") == "0 1 2 3 4 5 6 7"
    resume(fn, resume="changed")
    assert words_in("whole") == "6 7"


def test_a_file_that_each_step_begins_anew_may_be_appended_to():
    def fn(world):
        for step in steps(world):
            if world.rank == 0:
                Path("status").write_text("step ")
                append("status", step)

    crash(fn)
    resume(fn)
    assert words_in("status") == "step 5"
