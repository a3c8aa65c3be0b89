"""dpm's MPI settings yield to those of the user and the site, and reach no other program."""

import ast
import os
import subprocess
import sys

import pytest
from dpm import _core
from support import DPM, MPI_LIBRARY, ROOT, needs, needs_early_exit, needs_open_mpis_settings

# Grows, and prints the values that each member's Open MPI has really taken.
REPORT = """
    import ctypes, dpm
    from dpm import _core

    def taken(name):
        mpi, number = ctypes.CDLL(_core.library()[0]), ctypes.c_int()
        place = ctypes.POINTER(ctypes.c_char_p)()
        if mpi.mca_base_var_find_by_name(name.encode(), ctypes.byref(number)) == 0:
            mpi.mca_base_var_get_value(number, ctypes.byref(place), None, None)
            return (place[0] or b"").decode()

    def fn(world):
        names = "pml", "btl", "btl_tcp_if_include", "btl_tcp_if_exclude"
        return world.comm.gather({name: taken(name) for name in names})

    if seen := dpm.run(fn, size=int(__import__("sys").argv[1])):
        assert seen == seen[:1] * len(seen), seen
        print(seen[0])
"""
UCX = "pml = ucx\npml_ucx_tls = any\npml_ucx_devices = any\n"
WAYS = {"python": ([sys.executable], None), "mpiexec": ([sys.executable], 1)}
WAYS["dpm run"] = [*DPM, "run"], None


def with_file(launcher, source, text):
    """Put the text where Open MPI looks for it, and return the environment that leads there."""
    folder = str(launcher.folder)
    name, env = {
        "site": ("openmpi-mca-params.conf", {"OPAL_SYSCONFDIR": folder}),
        "override": ("openmpi-mca-params-override.conf", {"OPAL_SYSCONFDIR": folder}),
        "user": (".openmpi/mca-params.conf", {"HOME": folder}),
        "listed": ("own.conf", {"OMPI_MCA_mca_base_param_files": f"/none,{folder}/own.conf"}),
        "tune": ("own.conf", {"OMPI_MCA_mca_base_envar_file_prefix": f"{folder}/own.conf"}),
    }[source]
    launcher.write(text, name)
    return env | {"UCX_NET_DEVICES": "lo"} if "ucx" in text else env


def report(launcher, env, how="python", size=2):
    start, n = WAYS[how]
    done = launcher.run([*start, launcher.write(REPORT), size], n=n, env=env)
    return ast.literal_eval(done.stdout.splitlines()[-1])


@needs_open_mpis_settings
def test_the_defaults_keep_every_transport_within_a_host(launcher):
    taken = report(launcher, {})
    assert (taken["pml"], taken["btl_tcp_if_include"]) == ("ob1", "lo")
    assert taken["btl"].startswith("^") and "smcuda" not in taken["btl"]


@needs_open_mpis_settings
@pytest.mark.parametrize(
    ("source", "how"),
    [("site", "mpiexec"), ("user", "dpm run"), ("listed", "python"), ("tune", "python")],
)
def test_a_list_of_interfaces_to_leave_out_is_kept_but_for_loopback(launcher, source, how):
    line = "--mca btl_tcp_if_exclude " if source == "tune" else " btl_tcp_if_exclude\t= "
    text = f"# btl = self\n/*\nbtl = self\n*/\n{line}lo,docker0,127.0.0.1/8\n"
    taken = report(launcher, with_file(launcher, source, text), how)
    assert (taken["btl_tcp_if_include"], taken["btl_tcp_if_exclude"]) == ("", "sppp,docker0")
    assert taken["btl"].startswith("^")


@needs_open_mpis_settings
@pytest.mark.parametrize("source", ["site", "override", "environment"])
def test_a_choice_of_transports_is_kept(launcher, source):
    env = {"OMPI_MCA_btl": "self,tcp"}
    if source != "environment":
        env = with_file(launcher, source, "btl = self,tcp\n")
    assert report(launcher, env)["btl"] == "self,tcp"


@needs_open_mpis_settings
@pytest.mark.parametrize("how", ["python", "dpm run"])
def test_the_launchers_interfaces_are_left_to_the_user(launcher, how):
    env = with_file(launcher, "user", "oob_tcp_if_exclude = docker0\n")
    if not launcher.is_isolated:
        pytest.skip("without a network namespace, the launcher would listen beyond loopback")
    assert report(launcher, env, how)["pml"] == "ob1"


@needs_open_mpis_settings
@pytest.mark.parametrize("line", ["btl = ^tcp", "btl_tcp_if_include = ib9"])
def test_a_spawn_that_no_transport_could_reach_is_refused(launcher, line):
    env = with_file(launcher, "site", line + "\n")
    said = launcher.python(REPORT, 2, n=None, env=env, status=1).stderr
    assert "SpawnError: Open MPI has started without a network transport" in said


@needs_open_mpis_settings
def test_one_switch_turns_all_defaults_off(launcher):
    env = with_file(launcher, "site", "") | {"DPM_MPI_DEFAULTS": "off"}
    taken = report(launcher, env, "dpm run", size=1)
    assert (taken["pml"], taken["btl"]) == ("", "") and not taken["btl_tcp_if_include"]


@needs_open_mpis_settings
@pytest.mark.parametrize(
    ("env", "files"),
    [
        ({"PBS_NODEFILE": "nodes"}, "a\na\nb\n"),
        ({"PE_HOSTFILE": "nodes"}, "a 2 q UNDEFINED\nb 1 q UNDEFINED\n"),
        ({"LSB_MCPU_HOSTS": "a 2 b 1"}, ""),
    ],
)
def test_an_allocation_of_several_hosts_gets_no_settings_for_one(launcher, env, files):
    launcher.write(files, "nodes")
    assert report(launcher, env | with_file(launcher, "site", ""), size=1)["pml"] == ""


@pytest.mark.parametrize("how", ["python", "mpiexec", "dpm run", "dpm run --recover", "cluster"])
def test_no_setting_reaches_a_program_that_the_script_starts(launcher, how):
    script = """
        import os, subprocess, sys, dpm

        how = sys.argv[1]

        def leaks(world=None):
            entries = os.popen("env -0").read().split("\\0")
            names = {entry.partition("=")[0] for entry in entries} | set(os.environ)
            ours = "_pml", "_btl", "_if_include", "_when_idle", "_YIELD", "_finalize"
            ours += "_ft_enable", "dpm_settings", "_FINALIZE", "PRTE_ALLOW_RUN_AS_ROOT"
            ours += ("_gds",) * (how != "python")  # there, PMIx itself sets it
            found = [name for name in names if name.endswith(ours) and "SOURCE" not in name]
            return world.comm.reduce(found) if world else found

        before = leaks()
        if how == "cluster":
            with dpm.Cluster(1) as cluster:
                cluster.resize(2)
                during = cluster.run(leaks)
        else:
            during = dpm.run(leaks, size=2)
        print(before, during, leaks())
    """
    start, n = ([*DPM, *how.split()[1:]], None) if "dpm" in how else WAYS.get(how, WAYS["python"])
    if not launcher.is_isolated:
        pytest.skip("without a network namespace, the tests set some of these themselves")
    assert launcher.run([*start, launcher.write(script), how], n=n).stdout == "[] [] []\n"


@needs_open_mpis_settings
@pytest.mark.parametrize("n", [None, 1])
def test_the_programs_own_start_of_mpi_and_own_spawns_get_the_settings(launcher, n):
    script = """
        import sys, dpm, mpi4py
        mpi4py.rc.initialize = False
        from mpi4py import MPI

        MPI.Init_thread()
        print(dpm.run(lambda world: world.size, size=2))
        child = "from mpi4py import MPI; c = MPI.Comm.Get_parent(); c.send(7, 0); c.Disconnect()"
        info = MPI.Info.Create({"map_by": "slot:OVERSUBSCRIBE"})
        children = MPI.COMM_SELF.Spawn(sys.executable, ["-c", child], info=info)
        print(children.recv())
        children.Disconnect()
        MPI.Finalize()
    """
    assert launcher.python(script, n=n, env=launcher.library_path()).stdout == "2\n7\n"


@needs_open_mpis_settings
@needs(len(os.sched_getaffinity(0)) > 1, "a second core to tell binding by")
def test_dpm_run_binds_only_by_a_policy(launcher):
    script = launcher.write("import os; print(len(os.sched_getaffinity(0)))")
    cores = len(os.sched_getaffinity(0))
    assert launcher.run([*DPM, "run", script], n=None).stdout == f"{cores}\n"
    env = with_file(launcher, "user", "hwloc_base_binding_policy = hwthread\n")
    assert launcher.run([*DPM, "run", script], n=None, env=env).stdout == "1\n"
    if _core.library()[2] >= 5:
        env = {"PRTE_MCA_mapby": "hwthread", "PRTE_MCA_bindto": "hwthread"}
        assert launcher.run([*DPM, "run", script], n=None, env=env).stdout == "1\n"


@needs(_core.library()[2] >= 5, "the fault of PMIx_Connect across hosts")
def test_the_connect_call_is_found_where_open_mpi_6_has_it(launcher, run_c):
    source = "int PMIx_Connect(); void *imported(void) { return PMIx_Connect; }"
    library = launcher.compile(launcher.write(source, "libopen_mpi.so.c"), "-shared", "-fPIC")
    assert run_c("tests/c/test_connect.c", library, n=None).stdout == "diverted\n"


def has_ucx():
    info = MPI_LIBRARY.parents[1 if MPI_LIBRARY.parent.name == "lib" else 2] / "bin/ompi_info"
    return info.exists() and "pml: ucx" in subprocess.check_output([info], text=True)


needs_ucx = needs(has_ucx(), "the pml for UCX")


@needs_ucx
def test_under_ucx_the_sites_pml_stays_and_leavers_sleep(launcher):
    script = """
        import time, dpm, numpy as np, psutil

        def fn(world):
            u = world.array("u", 1000, init=np.arange)
            seen = world.state(pids=())
            for step in world.steps(4):
                u.local += 1
                seen.pids = tuple({*seen.pids, *(member.pid for member in world.members)})
            leavers = [psutil.Process(pid) for pid in seen.pids if pid != world.members[0].pid]
            spent = lambda: sum(sum(leaver.cpu_times()[:2]) for leaver in leavers)
            before = spent()
            time.sleep(1)
            return len(leavers), spent() - before < 0.25, u.gather().sum()

        if result := dpm.run(fn, schedule={1: 4, 2: 3, 3: 1}, leavers="exit"):
            print(*result)
    """
    env = with_file(launcher, "site", UCX)
    assert report(launcher, env)["pml"] == "ucx"
    done = launcher.python(script, env=env)
    assert done.stdout == "3 True 503500.0\n" and "parks instead of exiting" in done.stderr


@pytest.mark.slow
@needs_ucx
def test_under_ucx_recovery_relaunches_and_says_so(launcher):
    death = "os.path.exists('died') or (open('died', 'w'), os.kill(os.getpid(), 9))"
    options = f"checkpoint='saved', checkpoint_every=2, script={{5: {death!r}, 'last': 8}}"
    words = [*DPM, "run", "--recover", "-n", 2, ROOT / "tests/plate.py", options]
    done = launcher.run(words, n=None, env=with_file(launcher, "site", UCX))
    assert done.stdout.endswith("right\n") and "launching again (1 of 3)" in done.stderr
    assert ("keeping pml=ucx" in done.stderr) == _core.has_fault_tolerance()


@needs_early_exit
def test_a_workaround_can_be_turned_off(launcher):
    script = "import dpm; dpm.run(lambda w: [*w.steps(2)], schedule={1: 1}, leavers='exit')"
    assert launcher.python(script).stderr == ""
    done = launcher.python(script, env={"DPM_WORKAROUNDS_OFF": "yield, early-exit"})
    assert "parks instead of exiting" in done.stderr
