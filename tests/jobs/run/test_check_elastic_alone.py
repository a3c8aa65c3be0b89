"""check_elastic under plain ``python``, where its first spawn starts the launcher's daemon."""

import sys

SCRIPT = """
    import os, dpm

    def count(world):
        if world.rank == 0 and not os.path.exists("steps.csv"):
            with open("steps.csv", "a") as file:
                print("step", file=file)
        for step in world.steps(4):
            if world.rank == 0:
                with open("steps.csv", "a") as file:
                    print(step, file=file)

    dpm.testing.check_elastic(count)
    assert not os.path.exists("steps.csv")
    dpm.run(count, schedule={2: 3})
    assert open("steps.csv").read().split() == ["step", *"0123"]
"""


def test_it_leaves_no_file_and_a_later_run_can_spawn(launcher):
    launcher.run([sys.executable, launcher.write(SCRIPT)], n=None)
