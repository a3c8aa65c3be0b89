"""What every process of a run executes, and how a newcomer gets it."""

import os
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from dpm import _core
from dpm._base import entry_points, payloads
from dpm._base.connections import Address
from dpm._base.warning import warn
from dpm._checkpoint.loading import Settings
from dpm._handover.messages import Terms
from dpm._run import newcomer, scan, script_state
from dpm._run.arguments import Arguments
from dpm._run.driver import Driver
from numpy.typing import NDArray


class Program(NamedTuple):
    fn: Callable[..., Any]
    arguments: Arguments
    result_to_all: bool
    progress: bool
    is_named: bool
    checkpoints: Settings | None = None
    supervisor: tuple[Address, int] | None = None  # and the number of the launch
    terms: Terms | None = None  # if it can be handed over
    policy: Callable[[Any], Any] | None = None
    has_labels: bool = False


def pack_greeting(
    assemble: Callable[..., Driver],
    program: Program,
    main_names: dict[str, Any],
    initializer: Callable[[], object] | None = None,
) -> tuple[NDArray[np.uint8], ...]:
    """Pack what newcomers get: the owner's surroundings, the program, and its arrays uncopied."""
    buffers: list[pickle.PickleBuffer] = []
    problem, pickled, labelled = None, b"", program.arguments.labelled()
    labelled |= {"the initializer": initializer, "the policy": program.policy}
    try:
        with payloads.by_value_unless_importable(program.fn, *labelled.values()):
            pickled = script_state.pack_with((assemble, program, main_names), buffers, initializer)
    except Exception as error:  # this matters only if a spawn is needed
        buffers.clear()
        problem = (
            "The function, with its arguments and the globals that it uses, cannot be pickled "
            f"for a new process: {type(error).__name__}: {error}"
        ) + scan.name_unpicklable(program.fn, labelled)
        warn(f"this run cannot spawn. {problem}")
    parts: list[Any] = [newcomer.describe_surroundings(problem), pickled]
    parts += [buffer.raw() for buffer in buffers]
    return tuple(np.frombuffer(part, np.uint8) for part in parts)


def set_command(job: _core.Job, reserve: int, short: int = 0) -> None:
    """Tell the owner's job how to spawn. ``short`` more are needed to reach the starting size."""
    command = tuple(map(os.fsencode, entry_points.python_command("dpm._run.newcomer")))
    job.set_command(command, reserve + short if reserve else 0)  # one batch for both
    job.set_command(command, reserve)
