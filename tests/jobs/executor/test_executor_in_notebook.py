import os
import signal

from support import ROOT, all_gone

START = f"""
import os, sys, time
sys.path.append({str(ROOT / "tests")!r})
import dpm, farm
pool = dpm.Executor(2)
"""


def test_tasks_follow_the_cells_and_show_their_output_there(kernel):
    kernel.run(START)
    for factor in 2, 3:
        kernel.run(f"def scale(x):\n    return {factor} * x")
        assert kernel.run("list(pool.map(lambda x: scale(x), [1]))") == f"[{factor}]\n"
        assert kernel.run(f"pool.submit(print, 'é{factor}').result()") == f"é{factor}\n"
    assert kernel.run("pool.submit(os.system, 'echo from C >&2').result();") == "from C\n"
    kernel.run("def halve(n):\n    return 1 / n")
    said = kernel.run("pool.submit(halve, 0).result()")
    assert "Cell In[9], line 2, in halve" in said and "return 1 / n" in said
    kernel.run("list(pool.map(scale, range(1500), progress=True));")
    assert 'value="1500" max="1500"' in kernel.outputs[-1]["data"]["text/html"]


def test_an_interrupt_ends_a_map_and_a_dead_kernel_leaves_no_worker(kernel):
    kernel.run(START)
    cell = "list(pool.map(lambda n: print('asleep') or time.sleep(600), range(9)))"
    assert "KeyboardInterrupt" in kernel.run(cell, interrupt_at=["asleep"])
    assert kernel.run("pool.resize(2); list(pool.map(abs, [-1, -2]))").endswith("[1, 2]\n")
    workers = eval(kernel.run("pool.submit(time.sleep, 600); farm.pids(pool)"))
    os.kill(kernel.manager.provisioner.pid, signal.SIGKILL)
    assert len(workers) == 2 and all_gone(workers)
