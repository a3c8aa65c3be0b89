"""A job that keeps dpm's own objects in each kind of declared data that is pickled.

Commit 4e16a8f, the first release, wrote tests/checkpoint-v1-objects by
`mpiexec -n 2 python tests/kept_objects.py tests/checkpoint-v1-objects`.
"""

import pickle
import sys

import dpm


def collect(world):
    return {
        "history": world.history,
        "change": world.history[0],
        "members": world.members,
        "offsets": world.clock.offsets(),
        "error": dpm.Timeout("late"),
        "functions": [dpm.rollup, dpm.exchange, dpm.handshake, dpm.run, dpm.current_world],
        "methods": [dpm.World.grow, dpm.Job.poll, dpm.Clock.now, dpm.Exchanger.wait],
        "classes": [type(world.state()), type(world.tally("tally", [])), dpm.Cluster],
    }


def keep(world, *arguments):
    """Return all that was kept, as each member has it, and the step at which the run began."""
    state, tally = world.state(), world.tally("tally", [])
    rows = world.rows("rows", list)
    first = world.cached("first", list)
    for step in world.steps(4):
        first.append(step)
        if step == 1:
            objects = world.once("once", lambda: collect(world))
            state.objects, state.nested = objects, pickle.dumps(objects)
            rows.local.append(objects)
            tally.add([objects])
    kept = [state.objects, pickle.loads(state.nested), world.once("once", list), *tally.total()]
    return world.comm.allreduce(kept + rows.local), first[0]


def history_of(world):
    list(world.steps(2))
    return world.history[0]._replace(pause=0.0, time=0.0, bytes_moved=0)


def run(folder, schedule, **options):
    """The arguments are dpm's objects too, since a checkpoint's manifest describes them."""
    change = dpm.run(history_of, size=1, schedule={1: 2}, leavers="park", result="all")
    options = {"checkpoint": folder, "checkpoint_every": 2, "result": "all"} | options
    return dpm.run(keep, change, dpm.rollup, dpm.World, schedule=schedule, **options)


if __name__ == "__main__":
    run(sys.argv[1], {1: 2}, size=1)
