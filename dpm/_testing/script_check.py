"""``dpm check`` for a script: it runs with ``check_elastic`` in place of each ``dpm.run``."""

import functools
import json
import sys
from collections.abc import Callable
from typing import Any

from dpm._base import current, entry_points
from dpm._base.stderr import say
from dpm._newcomers.arguments import Arguments
from dpm._testing.checking import check
from dpm._testing.comparison import Tolerance
from dpm._testing.trials import Trials, make_home


def _check_run(
    tolerance: Tolerance, ignored: list[str], fn: Callable[..., Any], *args: Any, **options: Any
) -> Any:
    comm = current.resolve(options.get("comm"))
    arguments = Arguments.parse(args, options.get("kwargs"))
    with make_home(comm) as home:
        trials = Trials(fn, arguments, comm, options.get("initializer"), home, ignored)
        trials.reports_data = True
        try:
            value = check(trials, comm, tolerance)["value"]
        except AssertionError as error:
            if comm.rank == 0:
                say(str(error))
            comm.Barrier()
            raise SystemExit(1) from None
    if comm.rank == 0:
        say(f"{getattr(fn, '__name__', 'the function')} gives the same answer through every change")
    return value if comm.rank == 0 or options.get("result") == "all" else None


def main() -> None:
    rtol, ignored = json.loads(sys.argv[1])
    del sys.argv[:2]
    vars(sys.modules["dpm"])["run"] = functools.partial(_check_run, Tolerance(rtol, 0), ignored)
    entry_points.run_script()
