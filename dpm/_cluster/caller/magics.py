"""``%%dpm``: a cell that runs on a cluster's members."""

import contextlib
import re
from typing import Any

from dpm._base.errors import Error
from dpm._cluster.caller import cluster as clusters
from dpm._cluster.caller.completion import make_matcher
from dpm._cluster.caller.ipython import shorten_traceback
from IPython.core import magic_arguments
from IPython.core.error import UsageError as MagicError

_RANKS = re.compile(r"(\d{1,6})(?:-(\d{1,6}))?")


def _parse_ranks(text: str) -> list[int]:
    ranks: list[int] = []
    for part in text.split(","):
        match = _RANKS.fullmatch(part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise MagicError(f"--ranks takes ranks and ranges, as in 0,2-3, not {text!r}")
        ranks += range(int(match[1]), int(match[2] or match[1]) + 1)
    return ranks


def _find_cluster(shell: Any, name: str | None) -> clusters.Cluster:
    found = clusters.newest() if name is None else shell.user_ns.get(name)
    if isinstance(found, clusters.Cluster):
        return found
    if name is not None:
        raise MagicError(f"the variable {name!r} does not hold a dpm.Cluster")
    raise MagicError("there is no cluster. Start one first: cluster = dpm.Cluster(2)")


def register(shell: Any) -> None:
    running: dict[str, str | None] = {"cell_id": None}

    def note_cell(info: Any) -> None:
        running["cell_id"] = getattr(info, "cell_id", None)

    arguments: Any = magic_arguments

    def dpm(line: str, cell: str) -> None:
        """Run the cell on a cluster's members, in a lasting namespace that holds `world`."""
        __tracebackhide__ = True
        options = arguments.parse_argstring(dpm, line)
        cluster = _find_cluster(shell, options.cluster)
        ranks = None if options.ranks is None else _parse_ranks(options.ranks)
        filename = f"<Cell In[{len(shell.history_manager.input_hist_raw) - 1}]>"
        # Where the front end tells cells apart, an edited set-up cell replaces its old self.
        cell_id, source = running["cell_id"], "\n" + cell  # %%dpm is line 1
        try:
            cluster._execute(source, filename, options.setup, cell_id, ranks)
        except (Error, ValueError, TypeError, KeyboardInterrupt) as error:
            shorten_traceback(error)
            raise

    def cluster_of(line: str) -> clusters.Cluster | None:
        with contextlib.suppress(MagicError, ValueError):
            return _find_cluster(shell, arguments.parse_argstring(dpm, line).cluster)
        return None

    for decorate in (
        arguments.argument("--cluster", metavar="NAME", help="its variable (default: the newest)"),
        arguments.argument("--ranks", help="run on these alone, as in 0,2-3"),
        arguments.argument("--setup", action="store_true", help="run again after each resize"),
        arguments.magic_arguments(),
    ):
        decorate(dpm)
    shell.events.register("pre_run_cell", note_cell)
    shell.Completer.custom_matchers.append(make_matcher(cluster_of))
    shell.register_magic_function(dpm, "cell")
