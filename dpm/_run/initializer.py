"""``initializer=``: a function that each process calls once, before it has the user's function."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dpm._base.errors import MemberError, users_traceback
from dpm._run import user_modules

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


def call_together(fn: Callable[[], object], comm: "Intracomm") -> None:
    """Call it in the launch processes. If it raises in any, raise MemberError in all."""
    failure = text = None
    user_modules.note_changes(user_modules.SCRIPT)
    try:
        fn()
    except Exception as error:
        failure, text = error, users_traceback(error).rstrip()
    user_modules.note_changes(user_modules.INITIALIZER)
    for rank, theirs in enumerate(comm.allgather(text)):
        if theirs:
            problem = f"the initializer failed on rank {rank} of {comm.size}:\n{theirs}"
            raise MemberError(problem, rank) from failure


def globals_of(fn: Any) -> dict[str, Any]:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return getattr(fn if hasattr(fn, "__globals__") else type(fn).__call__, "__globals__", {})


def call_early(fn: Callable[[], object]) -> dict[str, Any]:
    """Call it in a process that has yet to unpickle the function. Returns the globals that it set.

    They must be set again afterwards, since the function comes with their values from before.
    """
    variables = globals_of(fn)
    before = dict(variables)
    fn()
    return {k: v for k, v in variables.items() if k not in before or before[k] is not v}
