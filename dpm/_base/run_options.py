"""What ``dpm run`` tells its launch, through one environment variable.

A compiled program reads it in csrc/program/options.c.
"""

import json
import os
from typing import Any, NamedTuple

_RUN_VARIABLE = "DPM_RUN_OPTIONS"


class RunOptions(NamedTuple):
    name: str | None = None
    script_name: str | None = None  # for a job that has no other
    reserve: int | None = None
    terms: Any = None  # those of _link/messages.py
    is_relaunch: bool = False  # after a death
    tolerates_faults: bool = False  # whether MPI was launched to outlive a death
    policy: Any = None  # as _policies/flags.py gives it
    has_labels: bool = False
    has_terminal: bool = False  # that shows the standard error of `dpm run`
    resume: str | None = None  # in place of each run's own
    first_calls: Any = None  # in a relaunch, by run, what _run/identity.py has told the supervisor
    protection: Any = None  # the job's output so far, as _files/script.py gives it
    journals: str | None = None  # under --recover, how the paths of its runs' journals begin
    job: str | None = None  # marks the entries of its launches among the names
    checkpoint: str | None = None  # these three in place of each run's own
    checkpoint_every: int | None = None
    schedule: Any = None  # pairs of a step and a size, in the order of the steps
    compiled: Any = None  # for a compiled program, as _supervisor/compiled.py gives it
    trial: Any = None  # for a compiled program, as _testing/program_check.py gives it

    def as_environment(self) -> dict[str, str]:
        return {_RUN_VARIABLE: json.dumps(self._asdict())}


# Taken out, so that a job which the script launches is not mistaken for this one.
RUN_OPTIONS = RunOptions(**json.loads(os.environ.pop(_RUN_VARIABLE, "{}")))
