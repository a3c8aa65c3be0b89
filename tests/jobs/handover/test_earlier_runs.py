"""A successor gets the results of earlier runs, but not what else they have left behind."""

from support import DPM

SCRIPT = """
import dpm

results, cache = {"offset": 0}, {}

class Model:
    def calibrate(self, world):
        WORK
        return 3

def main(world):
    for step in world.steps(4):
        if step == 1:
            try:
                world.grow(1, hosts="host1")
            except dpm.SpawnError as error:
                print(error)
    return 4

offset = dpm.run(Model().calibrate)
if value := dpm.run(main):
    print(value + offset + results["offset"])
"""


def run(network, work):
    return network.run(*DPM, "run", network.launcher.write(SCRIPT.replace("WORK", work)))


def test_a_run_that_has_changed_globals_or_arguments_prevents_a_handover(network):
    printed = run(network, "global late; results['offset'] = self.found = late = 10").stdout
    assert "earlier run of Model.calibrate has changed" in printed and printed.endswith("\n17\n")
    for words in ("results['offset'] was 0, but is now 10", "self differs", "late is new"):
        assert words in printed


def test_one_that_has_only_filled_its_scratch_does_not(network):
    done = run(network, "world.scratch('cache'); cache[1] = results['offset']")
    assert done.stdout == "7\n" and "handed over" in done.stderr
