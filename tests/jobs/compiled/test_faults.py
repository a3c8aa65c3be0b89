"""What would give a compiled program a wrong answer is an error that says what to do."""

import pytest
from support import DPM, ROOT, wait_for

RESIZED = "-n 2 --schedule 10:3"


def slow(*row):
    return pytest.param(*row, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("world-scan", "MPI_Exscan was given MPI_COMM_WORLD, which would not be the job"),
        ("overlap", 'do not tile the array "sheet": the boxes of ranks 0 and 1 overlap'),
        ("differ", '"own" differs between ranks 0 and 1 before step 0'),
        ("leave-out", '"turns" was left out before step 5'),
        ("log", "log.txt stays open for writing between steps"),
        ("header", "the steps write to lines.txt, but the set-up makes that file"),
        ("own-all", 'of the items "lengths" is owned by both rank 0 and rank 1'),
        slow("renumber", 'of the items "lengths", but no member had it before the change'),
        slow("lengths", "rows, but its offsets say otherwise"),
        slow("world-rank", "MPI_Comm_rank was given MPI_COMM_WORLD"),
        slow("add-name", '"more" is kept before step 5, but was not before the earlier ones'),
        slow("twice", '"turns" is kept twice'),
        slow("reshape", "shape 9 x 7, but before step 5 it is an array of <f8, shape 9 x 8"),
        slow("gaps", 'the type of "pair" is null or has gaps'),
        slow("stray", "a message from rank 0 with tag 9 is under way"),
        ("wander", "a message from rank 0 with tag 8 is under way"),
        ("request pending", "an MPI_Irecv is under way before step 1"),
        slow("no-count", "Take their number from dpm_count_rows"),
        slow("second-loop", "A program has one loop"),
        slow("enter-once", "the program did not call dpm_enter again"),
        slow("early", "dpm_keep was called before dpm_enter"),
    ],
)
def test_it_is_one_error_and_no_result(sheet, fault, words):
    done = sheet.run(RESIZED, 30, do=fault, status=1)
    (line,) = done.stderr.splitlines()
    assert words in line and "turns and" not in done.stdout


def test_comm_world_after_a_change_ends_the_job(sheet):
    done = sheet.run(RESIZED, 30, do="world-late", status=1)
    assert "MPI_Exscan was given MPI_COMM_WORLD, which is not the job once" in done.stderr
    assert "turns and" not in done.stdout


def test_a_request_from_outside_is_declined_and_the_job_computes_on(launcher, sheet):
    job = sheet.start("-n 2", -1, do="slow world-scan")
    wait_for((launcher.folder / "names/sheet.job").exists)
    assert "MPI_Exscan was given MPI_COMM_WORLD" in launcher.dpm("resize", "sheet", 1, status=1)
    (launcher.folder / "stop").touch()
    assert launcher.finish(job).stdout.endswith("11 beads on 2\n")


def test_what_is_no_fault(sheet):
    done = sheet.run("-n 2 --schedule 10:3,20:1", 30, do="log append request free-comm")
    assert done.stderr == "" and done.stdout.endswith("30 turns and 11 beads on 1\n")


def test_an_error_is_the_exit_status_even_if_the_program_drops_it(launcher, sheet):
    launcher.run([sheet.program, 9], n=None, status=1, env={"DO": "twice drop-status"})


@pytest.mark.slow
def test_a_stop_saves_what_has_failed_a_check_but_no_resume_takes_it_unasked(sheet):
    flags = "-n 2 --checkpoint saved"
    assert (
        "The job is saved even so"
        in sheet.run(flags, 120, do="differ later warn", status=75).stderr
    )
    assert (
        "although a check had failed" in sheet.run(flags, 120, do="differ later", status=1).stderr
    )


def test_a_checkpoint_of_another_run(sheet, build):
    def refusal(*arguments, flags="", do=""):
        said = sheet.run(f"--checkpoint saved {flags}", *arguments, do=do, status=1).stderr
        assert "saved/dpm-000001 does not fit this run" in said
        return said

    sheet.run("--checkpoint saved --checkpoint-every 5", 8, "a")
    assert "argument 2 differs. To start afresh" in refusal(8, "b")
    assert '"turns" is no longer kept' in refusal(8, "a", do="no-turns")
    assert "was an array of <f8, shape 9 x 7, but is now an array of <f4" in refusal(
        8, "a", do="floats"
    )
    assert "at step 5, but the loop has only 3" in refusal(3, flags="--resume changed")
    sheet.program = build("tests/c/sheet.c", "-O0", name="rebuilt")
    assert "another program, or another build of it" in refusal(8, "a")
    done = sheet.run("--checkpoint saved --resume changed", 12)
    assert "at step 5" in done.stderr and done.stdout.endswith("12 turns and 11 beads on 1\n")


def test_a_program_that_does_not_call_dpm_start(launcher, build):
    said = launcher.dpm("run", build("examples/diffusion.c"), status=1)
    assert "does not call dpm_start" in said and "--restart-file" in said


PROFILER = """
    #include <mpi.h>
    #include <stdio.h>
    int MPI_Exscan(const void *a, void *b, int n, MPI_Datatype type, MPI_Op op, MPI_Comm comm)
    {
        puts("profiled");
        return PMPI_Exscan(a, b, n, type, op, comm);
    }
"""


def test_a_profiler_still_sees_the_calls(launcher, sheet, build):
    source = launcher.write(PROFILER, "profiler.c")
    library = launcher.compile(source, "-shared", "-fPIC")
    done = launcher.run(["env", f"LD_PRELOAD={library}", sheet.program, 3], n=1)
    assert done.stdout.count("profiled") == 3
    linked = build("tests/c/sheet.c", source, name="profiled")
    assert launcher.run([linked, 3], n=1).stdout.count("profiled") == 3


def build_fortran(build, binding):
    return build(ROOT / "tests/c/bindings.F90", f"-DBINDING={binding}", name=f"bindings{binding}")


@pytest.mark.parametrize("binding", [1, 2, 3], ids=["mpi_f08", "mpi", "mpif.h"])
def test_each_fortran_binding(launcher, build, binding):
    command = [*DPM, "run", "-n", 3, "--schedule", "2:1,3:2", build_fortran(build, binding)]
    assert launcher.run(command, n=None).stdout == "7 56 3.5 7.0 T rstfi 385 2\nthe end\n"
    said = launcher.run([*command, "world"], n=None, status=1).stderr
    assert "MPI_Barrier was given MPI_COMM_WORLD" in said
    said = launcher.run([*command, "pending"], n=None, status=1).stderr
    assert "an MPI_Ibarrier is under way before step 1" in said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [("section", '"row" is a section with gaps'), ("rank", '"flat" has rank 2, so global')],
)
def test_fortrans_own_faults(launcher, build, fault, words):
    assert words in launcher.run([build_fortran(build, 1), fault], n=2, status=None).stderr


def test_the_files_of_fortran(launcher, build):
    command = [
        *DPM,
        "run",
        "--checkpoint",
        "saved",
        "--checkpoint-every",
        4,
        build_fortran(build, 1),
    ]
    assert (
        "the steps write to lines.txt"
        in launcher.run([*command, "header"], n=None, status=1).stderr
    )
    (launcher.folder / "lines.txt").unlink()
    for _ in range(2):  # the second run goes back to step 4
        launcher.run([*command, "lines"], n=None)
        assert (launcher.folder / "lines.txt").read_text().split() == list("0123456")
