"""Tab completion in a ``%%dpm`` cell, from the variables of rank 0."""

import re
from collections.abc import Callable
from typing import Any

from dpm._cluster.caller.cluster import Cluster
from IPython.core import completer

_DOTTED = re.compile(r"(?<![\w.])(?:[^\W\d]\w*\.)*\w*$")


def make_matcher(find_cluster: Callable[[str], Cluster | None]) -> Any:
    """``find_cluster`` is given the arguments of the magic."""

    def match(context: completer.CompletionContext) -> Any:
        command, _, arguments = context.full_text.lstrip().partition("\n")[0].partition(" ")
        dotted = _DOTTED.search(context.text_until_cursor)
        is_in_body = command == "%%dpm" and context.cursor_line > 0
        if not (is_in_body and dotted and (cluster := find_cluster(arguments))):
            return {"completions": []}
        *path, start = dotted[0].split(".")
        names = [
            name
            for name in sorted(cluster._list_names(path))
            if name.startswith(start) and (start or not name.startswith("_"))
        ]
        kind = "attribute" if path else "variable"
        return {
            "completions": [
                completer.SimpleCompletion(".".join([*path, name]), type=kind) for name in names
            ],
            "matched_fragment": dotted[0],
            "suppress": bool(path and names),  # the notebook's variable of that name is another
        }

    return completer.context_matcher(priority=1, identifier="dpm")(match)
