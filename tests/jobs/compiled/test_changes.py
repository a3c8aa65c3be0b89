"""A compiled program has all that a script has."""

import json
import random
import shutil
import signal
from pathlib import Path

import compilers
import pytest
import slurm_site
from dpm import _core
from slurm_site import await_world, field, on_site, output, say, submit
from support import DPM, IS_MPICH, ROOT, needs, wait_for, without_banner


def last_line(done):
    return without_banner(done.stdout).replace("\0", "").splitlines()[-1]


def lines_in(sheet, name):
    return list(map(int, (sheet.launcher.folder / name).read_text().split()))


def await_steps(launcher):
    wait_for((launcher.folder / "names/sheet.job").exists)
    wait_for(lambda: json.loads(launcher.dpm("status", "sheet", "--json"))["step"])


@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 9))]
)
def test_random_boxes_through_random_sizes(sheet, seed):
    chance = random.Random(seed)
    sizes = [chance.randint(1, 5) for _ in range(30)]
    schedule = ",".join(f"{step}:{size}" for step, size in enumerate(sizes))
    done = sheet.run(f"-n 5 --schedule {schedule}", 32, SEED=str(seed))
    assert (last_line(done), done.stderr) == (f"32 turns and 11 beads on {sizes[-1]}", "")


@pytest.mark.parametrize("ranks", [None, 2])
def test_without_dpm_run_it_resizes_itself(launcher, sheet, ranks):
    done = launcher.run(
        [sheet.program, 9], n=ranks, env={"DO": "grow finalize" if ranks else "grow"}
    )
    assert (last_line(done), done.stderr) == ("9 turns and 11 beads on 3", "")


def test_the_shell_resizes_it_hands_it_over_and_stops_it(network, sheet):
    def dpm(*words):
        return network.dpm("host0", words[0], "sheet", *words[1:])

    flags = "-n", 2, "--checkpoint", "saved"
    network.start(*DPM, "run", *flags, sheet.program, -1, DO="slow")
    assert network.next_world() == ["host0"] * 2
    assert "2 -> 3 members" in dpm("resize", 3)
    assert "handed over to host1, host2" in dpm("resize", "--hosts", "host1,host2")
    if not IS_MPICH:  # whose launcher cannot spawn on another host
        assert "2 -> 4 members" in dpm("resize", 4)
    assert "-> 1 members" in dpm("resize", 1, "--drain", "host1")  # which parks the owner
    status = json.loads(dpm("status", "--json"))
    assert [it["host"] for it in status["members"] if it["rank"] is not None] == ["host2"]
    assert [it["new_size"] for it in status["history"]][:2] == [3, 2]
    assert "handed over to host0" in dpm("resize", "--hosts", "host0:2")
    dpm("stop")
    said = network.launcher.finish(network.job, 75).stderr
    step = int(said.partition("saved step ")[2].split()[0])
    (network.launcher.folder / "stop").touch()
    done = sheet.run("-n 3 --checkpoint saved", -1)
    assert last_line(done) == f"{step + 1} turns and 11 beads on 3"


@pytest.mark.slow
def test_a_program_that_was_rebuilt_neither_joins_nor_takes_over(network, sheet, build):
    program = shutil.copy(sheet.program, network.launcher.folder)
    network.start(*DPM, "run", "-n", 2, program, -1, DO="slow")
    network.next_world()
    Path(program).unlink()
    shutil.copy(build("tests/c/sheet.c", "-O0", name="rebuilt"), program)
    assert "file has changed" in network.dpm("host0", "resize", "sheet", 3, status=1)
    said = network.dpm("host0", "resize", "sheet", "--hosts", "host1", status=1)
    assert "another build" in said
    (network.launcher.folder / "stop").touch()
    assert last_line(network.launcher.finish(network.job)).endswith("11 beads on 2")


@pytest.mark.parametrize(
    ("number", "status"),
    [
        (signal.SIGTERM, 75),
        pytest.param(signal.SIGUSR1, 75, marks=pytest.mark.slow),
        pytest.param(signal.SIGINT, 130, marks=pytest.mark.slow),
    ],
)
def test_a_signal_saves_it_even_in_a_step_that_outlasts_the_grace(launcher, sheet, number, status):
    job = sheet.start("-n 2 --checkpoint saved", -1, do="slow long-step", DPM_GRACE="0.5")
    wait_for((launcher.folder / "waiting").exists)
    job.send_signal(number)
    assert "and stopped, as asked" in launcher.finish(job, status).stderr
    assert json.loads(launcher.dpm("status", "sheet", "--json"))["state"] == "stopped"
    assert [path.name for path in launcher.folder.glob("saved/dpm-*")] == ["dpm-000001"]


@pytest.mark.slow
def test_a_policy_resizes_it_into_its_reserve(launcher, sheet):
    job = sheet.start("-n 1 --reserve 2 --efficiency 0.5 --sizes 3", -1, do="slow")
    await_steps(launcher)
    wait_for(lambda: json.loads(launcher.dpm("status", "sheet", "--json"))["size"] == 3)
    launcher.dpm("stop", "sheet")
    assert "Without --checkpoint, nothing was saved" in launcher.finish(job, 75).stderr


def test_labels_follow_the_rank(sheet):
    lines = sheet.run("-n 1 --label --schedule 2:2", 4).stdout.splitlines()
    assert len(lines) == 3 and lines[-1] == "[0] 4 turns and 11 beads on 2"


@needs(_core.has_fault_tolerance(), "fault tolerance")
@pytest.mark.slow
def test_a_spare_takes_a_dead_members_place(sheet):
    done = sheet.run("-n 4 --schedule 10:3 --recover", 40, do="die lines")
    assert "recovered in place, at step 10" in done.stderr
    assert lines_in(sheet, "lines.txt") == list(range(1, 41))
    assert last_line(done) == "40 turns and 11 beads on 3"


@needs(_core.has_fault_tolerance(), "fault tolerance")
def test_lines_that_began_after_the_last_snapshot_come_once(sheet):
    assert "recovered in place, at step 0" in sheet.run("-n 2 --recover", 40, do="die lines").stderr
    assert lines_in(sheet, "lines.txt") == list(range(1, 41))


def test_after_the_owners_death_it_is_launched_again(sheet):
    done = sheet.run(
        "-n 2 --recover --checkpoint saved --checkpoint-every 10", 40, do="die owner lines"
    )
    assert lines_in(sheet, "lines.txt") == list(range(1, 41))
    assert lines_in(sheet, "lines.txt.cut-at-51") == list(range(21, 26))
    assert "launching again" in done.stderr and "at step 20" in done.stderr
    assert last_line(done) == "40 turns and 11 beads on 2"


@pytest.mark.parametrize("flags", ["", "--recover"])
@pytest.mark.slow
def test_its_own_exit_status_is_the_jobs(sheet, flags):
    assert "launching again" not in sheet.run(f"-n 2 {flags}", 40, do="exit", status=7).stderr


SHEET_IN_PYTHON = """
    from functools import partial

    import dpm
    import numpy as np

    def turn(world):
        sheet = world.array("sheet", (9, 7), axis=(0, 1), halo=1)
        beads = world.rows("beads", list)
        s = world.state(turns=None)
        ids, nodes = (np.arange(13) - 4)[world.rank :: world.size] * 9999999999, {}
        for name in "lengths", "bonds":
            world.items(name, ids.copy, partial(nodes.get, name), partial(nodes.__setitem__, name))
        assert (nodes["bonds"][1] == np.repeat(ids, nodes["lengths"]) + s.turns).all()
        whole = sheet.gather()
        if world.rank == 0:
            print(s.turns, whole[2, 3], beads.local[0].tolist())
        for step in world.steps(13):
            sheet.padded[...] += 1
            beads.local[:, 1] += 1
            nodes["bonds"][1][:] += 1
            s.turns += 1

    dpm.run(turn)
"""


def test_c_and_python_resume_each_other(launcher, sheet):
    sheet.run("-n 2 --checkpoint saved --checkpoint-every 5", 8)
    flags = ["run", "-n", 3, "--checkpoint", "saved", "--checkpoint-every", 12]
    script = launcher.write(SHEET_IN_PYTHON)
    refused = launcher.run([*DPM, *flags, script], n=None, status=None)
    assert "a compiled program has saved it" in refused.stderr
    done = launcher.run([*DPM, *flags, "--resume", "changed", script], n=None)
    assert done.stdout == "5 22.0 [0, 5]\n"
    done = sheet.run("-n 4 --checkpoint saved --resume changed", 20)
    assert "at step 12" in done.stderr and last_line(done) == "20 turns and 11 beads on 4"


@pytest.mark.slow
@needs(not IS_MPICH, "an MPI_Init that the sanitizer accepts")
def test_under_the_sanitizers(launcher, compile_c):
    program = compile_c("tests/c/sheet.c", *sorted((ROOT / "csrc/program").glob("*.c")))
    flags = "-n 3 --checkpoint saved --checkpoint-every 7 --recover --label --schedule 2:5,5:1,9:3"
    for _ in range(2):  # the second run resumes
        env = {"ASAN_OPTIONS": "detect_leaks=0", "DO": "die lines"}
        done = launcher.run([*DPM, "run", *flags.split(), program, 40], n=None, env=env)
        assert last_line(done).endswith("40 turns and 11 beads on 3")


@on_site("--three")
def gets_and_returns_nodes():
    command = "DO=slow dpm run --slurm --listen host0 --checkpoint saved ./sheet -1"
    job = submit("--nodelist=host0", "--ntasks-per-node=1", command=command, output="out.txt")
    await_world(1)
    say("dpm", "resize", "sheet", 3)
    assert sorted(await_world(3)) == ["host0", "host1", "host2"]
    say("dpm", "resize", "sheet", 1)
    wait_for(lambda: not slurm_site.held("RUNNING"))
    Path("stop").touch()
    wait_for(lambda: field(job, "T") == "COMPLETED")
    assert output().endswith("11 beads on 1\n")


@pytest.mark.slow
def test_it_gets_nodes_from_slurm_and_gives_them_back(launcher, sheet):
    shutil.copy(sheet.program, launcher.folder)
    gets_and_returns_nodes(launcher)


@pytest.mark.parametrize(("env", "mode"), [({}, "none"), ({"UCX_TLS": "all"}, "unset")])
def test_every_process_loads_without_ucxs_hooks_unless_the_user_tunes_ucx(launcher, env, mode):
    source = r"""
        #include <dpm.h>
        #include <stdio.h>
        #include <stdlib.h>

        int main(int argc, char **argv)
        {
            const char *name = "UCX_MEM_MMAP_HOOK_MODE";
            puts(getenv(name) ? getenv(name) : "unset");
            dpm_start(&argc, &argv);
            for (MPI_Comm comm; dpm_enter(&comm);)
                while (dpm_step(NULL, 2))
                    continue;
            return dpm_finish() + (getenv(name) != NULL);
        }
    """
    program = compilers.build(launcher.folder, launcher.write(source, "hooks.c"))
    words = [*DPM, "run", "-n", 1, "--schedule", "1:2", program]
    done = launcher.run(words, n=None, env={"OMPI_MCA_pml": "ob1"} | env)
    assert done.stdout == f"{mode}\n" * 2
