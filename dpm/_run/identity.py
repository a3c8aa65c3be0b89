"""The fingerprint of a run, by which a resume, a relaunch or a successor knows it for the same."""

from collections.abc import Callable
from typing import Any

from dpm._base.errors import UsageError
from dpm._base.run_options import RUN_OPTIONS
from dpm._fingerprint import calls, digests, sources
from dpm._newcomers.arguments import Arguments
from dpm._recovery import lifeline


def describe(fn: Callable[..., Any], arguments: Arguments, is_required: bool) -> calls.Call | None:
    """Without a fingerprint a run cannot be handed over, but only checkpoints require one."""
    try:
        return calls.of(fn, *arguments)
    except Exception as error:
        if not is_required:
            return None
        raise UsageError(
            "checkpoint= needs a fingerprint of the function, its arguments and its globals, but "
            f"taking it raised {error!r}. Pass the object at fault as context="
        ) from error


def is_edited(run: str, call: calls.Call) -> bool:
    """Under --recover, whether an edit has changed that run since the job first came to it."""
    if lifeline.current is None:
        return False
    values = digests.of_text(ascii(sorted(call.texts.items())))
    code = digests.of_text("".join(sorted(map(sources.spell_file, call.files))))
    lifeline.current.tell(call=(run, values, code))
    first_values, first_code = (RUN_OPTIONS.first_calls or {}).get(run, (values, code))
    return bool(values != first_values and code != first_code)
