"""The notebooks and the magic, in a real Jupyter kernel."""

import os
import signal

import nbformat
import pytest
from kernels import texts_of
from nbclient import NotebookClient
from support import ROOT, all_gone


@pytest.mark.parametrize(
    ("name", "pictures", "phrases"),
    [
        ("1-tour", 2, ["[0-1] hello from 2 members", "[3] array([ 90., 100., 110.])", "660.0"]),
        ("2-live-resize", 2, ["main: step 6,000 of 6,000 on "]),
        ("3-protocols", 0, ["[0,2] {'atmosphere': 2, 'coupler': 3}", "[2] {1: array([2]), 2: "]),
        (
            "4-task-farm",
            1,
            [
                "400 of 400 tasks",
                "400 results from 4 workers",
                "4\nMemberLost(",
                "[1.0, 0.5, 0.333, ",
            ],
        ),
    ],
)
def test_each_notebook_runs(manager, name, pictures, phrases):
    assert len(list(ROOT.glob("notebooks/*.ipynb"))) == 4
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4)
    NotebookClient(notebook, timeout=100, km=manager).execute(cleanup_kc=True)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == pictures
    said = "".join(output["text"] for output in outputs if output.get("name") == "stderr")
    assert len(said.splitlines()) == said.count("its task runs again") == 2 * ("farm" in name)
    assert [phrase for phrase in phrases if phrase not in texts_of(outputs)] == []


@pytest.fixture
def kernel(kernel):
    kernel.start_cluster()
    return kernel


def test_cells_show_values_figures_and_their_own_lines(kernel):
    kernel.run("def halve(n):\n    return 1 / n\n\nclass Page:\n    _repr_html_ = lambda s: '<i>'")
    said = kernel.run("%%dpm\nrank = world.rank\nhalve(rank)")
    assert "rank 0 of 2 failed" in said and "site-packages" not in said
    assert "Cell In[4], line 3" in said and "halve(rank)" in said
    assert "Cell In[3], line 2, in halve" in said and "return 1 / n" in said

    kernel.run("def halve(n):\n    return n / 2")
    assert kernel.run("%%dpm --ranks 1\nhalve(rank)") == "[1] 0.5\n"
    kernel.run("%%dpm\nPage()")
    assert kernel.outputs[-1]["data"]["text/html"] == "<i>"
    # Only the last figures are folded however far apart the members are.
    drawing = "if rank == 0: plt.plot([1]); plt.show()\nplt.figure()"
    kernel.run(f"%%dpm\nimport matplotlib.pyplot as plt\n{drawing}")
    assert sum("image/png" in output.get("data", {}) for output in kernel.outputs) == 2

    kernel.run("%%dpm --setup\nprint('old')", cell_id="edited")
    kernel.run("%%dpm --setup\nprint('new')", cell_id="edited")
    assert kernel.run("cluster.resize(1)") == "[0] new\n"
    kernel.run("%%dpm\nprint('plain')", cell_id="edited")
    kernel.run("%%dpm --setup\nlater = lambda: halve(4)")
    kernel.run("def halve(n):\n    return n // 2\n\ndef own():\n    return cluster.size")
    assert kernel.run("%%dpm\nown = lambda: halve(2)\nown()") == "[0] 1\n"
    assert kernel.run("cluster.resize(2); dpm.Cluster(1).close()") == ""
    assert kernel.run("%%dpm\nlater()") == "[0-1] 2\n"

    kernel.run("cluster.submit(lambda world: [*world.steps(5, name='<b>')]).result();")
    bar = kernel.outputs[-1]["data"]["text/html"]
    assert 'value="5" max="5"' in bar and "&lt;b&gt;" in bar and "<b>" not in bar
    kernel.run("cluster.submit(lambda world: any(step == 2 for step in world.steps(9))).result();")
    ended = kernel.outputs[-1]["data"]["text/html"]
    assert "ended at step" in ended and "<progress" not in ended


def test_the_first_interrupt_keeps_the_members_and_the_second_restarts_them(kernel):
    cell = "%%dpm\nfor step in world.steps():\n    step == 0 and print('looping')"
    said = kernel.run(cell, interrupt_at=["looping"])
    assert "KeyboardInterrupt: dpm: the members were interrupted before step" in said
    assert eval(kernel.run("cluster['step']")) == [int(said.split()[-1]) - 1] * 2

    cell = "%%dpm\nprint('stuck'); world.comm.recv()"
    said = kernel.run(cell, interrupt_at=["stuck", "A second interrupt"])
    assert "The members were restarted, and run the set-up code again" in said
    assert all_gone(kernel.pids, within=0)
    assert kernel.run("%%dpm\n'step' in globals()") == "[0-1] False\n"


def test_restarting_or_killing_the_kernel_leaves_no_process(kernel):
    kernel.run("future = cluster.submit(lambda world: world.comm.recv())")
    kernel.manager.restart_kernel()
    assert all_gone(kernel.pids)
    kernel.start_cluster()
    os.kill(kernel.manager.provisioner.pid, signal.SIGKILL)
    assert all_gone(kernel.pids)


def test_errors_show_the_users_lines_alone_and_say_how_to_send_a_variable(kernel):
    kernel.run("import numpy as np\nsize = 3")
    assert 'Send it: cluster["size"] = size' in kernel.run("%%dpm\nsize")
    assert "np is imported here, but not on the members" in kernel.run("%%dpm\nnp")
    kernel.run("def job(world):\n    world.array('u', 2, init=lambda a, b: 1 / 0)")
    for cell in "cluster.run(job)", "cluster.submit(job).result()", "%%dpm\njob(world)":
        said = kernel.run(cell)
        assert "in <lambda>" in said and cell.split("\n")[-1] in said
        assert "site-packages" not in said and "concurrent" not in said


def test_a_submitted_job_prints_and_fails_in_its_own_cell(kernel):
    kernel.run(
        "import os, time\n"
        "def job(world):\n"
        "    while not os.path.exists('go'): time.sleep(0.01)\n"
        "    print('late', 1 / world.rank)"
    )
    kernel.run("future = cluster.submit(job)")
    own = kernel.request_id
    assert kernel.run("open('go', 'w').close(); future.exception();") == ""
    said = kernel.late_output[own]
    assert "[1] late 1.0" in said and "the submitted job failed: rank 0 of 2 failed" in said


def test_tab_completes_the_members_variables(kernel):
    def complete(code):
        reply = kernel.client.complete(code, reply=True, timeout=30)["content"]
        return [code[: reply["cursor_start"]].split("\n")[-1] + it for it in reply["matches"]]

    kernel.run("%%dpm\nfield = world.array('u', 4)")
    kernel.run("future = cluster.submit(lambda world: [*world.steps()])")
    assert complete("%%dpm\nx = fie") == ["x = field"]
    assert complete("%%dpm --setup\nfield.up") == ["field.update_halo"]
    assert complete("%%dpm\nprint(world.comm.Allredu")[0] == "print(world.comm.Allreduce"
    assert complete("x = fie") == []


def test_a_cluster_that_was_shown_or_has_failed_ends_when_it_is_replaced(kernel):
    kernel.run("cluster")
    assert kernel.run("_.size") == "2\n"
    kernel.run("cluster.run(lambda world: 1 / 0)")
    kernel.run("%%dpm\n1 / 0")
    kernel.run("cluster = dpm.Cluster(1)")
    assert all_gone(kernel.pids, within=0)


def test_autoreload_reaches_the_instances_in_every_worker(kernel, here):
    here.write("class Model:\n    def go(self):\n        return 1", "model.py")
    kernel.run("%load_ext autoreload\n%autoreload 2\nimport dpm, model, time")
    kernel.run(
        "pool, it = dpm.Executor(2), model.Model()\ngo = lambda: time.sleep(0.05) or it.go()"
    )
    cell = "print({it.result() for it in [pool.submit(go) for _ in range(4)]})"
    assert kernel.run(cell) == "{1}\n"
    here.write("class Model:\n    def go(self):\n        return 22", "model.py")
    assert kernel.run(cell) == "{22}\n"
    kernel.run("pool.shutdown()")


def test_autoreload_reaches_the_members(kernel, here):
    here.write("def f(world):\n    return 1", "model.py")
    kernel.run("%load_ext autoreload\n%autoreload 2\nimport model")
    assert kernel.run("cluster.run(model.f)") == "1\n"
    here.write("def f(world):\n    return 22", "model.py")
    assert kernel.run("cluster.run(model.f)") == "22\n"
    for rate in 3, 44, 555:
        here.write(f"RATE = {rate}\ndef f(world):\n    return RATE", "model.py")
        assert kernel.run("cluster.run(model.f)") == f"{rate}\n"
