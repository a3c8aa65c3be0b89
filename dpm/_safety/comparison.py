"""Comparing a paused entry with a rehearsal of the next."""

import datetime
import numbers
import time

from dpm._fingerprint import differences
from dpm._fingerprint.differences import Difference
from dpm._fingerprint.flow.liveness import Pause
from dpm._fingerprint.graph import Graph
from dpm._fingerprint.nodes import Node
from dpm._safety import messages, statements
from dpm._safety.messages import Found
from dpm._safety.rehearsal import Rehearsal
from dpm._safety.survey import Survey, users_frames

_CLOCKS = time.time, time.monotonic


def _is_measured(it: Difference, timed: set[str], started: list[float]) -> bool:
    """Whether it is a time that the set-up has taken, which no two entries can share."""
    value = it.new.value if type(it.new) is Node else it.new
    if not isinstance(value, (numbers.Real, datetime.datetime, datetime.timedelta)):
        return False
    spans = zip(started, (clock() for clock in _CLOCKS), strict=True)
    is_reading = type(it.old) is float and any(first <= it.old <= last for first, last in spans)
    return is_reading or it.path.partition("[")[0].rpartition(".")[2] in timed


def _describe(needed: Found, pauses: list[Pause], is_nested: bool) -> str:
    (first, line), *others = needed
    line = statements.find_assignment(first.path.rpartition(".")[2], pauses) or line
    return messages.setup_differs([(first, line), *others], is_nested)


def _require_undone(survey: Survey, before: Graph, pauses: list[Pause]) -> None:
    """The job cannot go on if the set-up has used up an iterator or the like."""
    now = survey.take(frame for frame, _ in pauses)
    found = differences.find(before, now, with_frames=False)
    if needed := survey.find_needed(now, found, pauses, is_result=False):
        survey.world._entry.refuse(_describe(needed, pauses, False))


def find_problem(
    survey: Survey, rehearsal: Rehearsal, changes: Found, left: Found, constant: set[int]
) -> str | None:
    """The set-up may make up for the steps' ``changes``, and for what is ``left``. Collective.

    ``constant`` has the addresses of large arrays that it is known not to write.
    """
    frames, started = users_frames(), [clock() for clock in _CLOCKS]
    graph, pauses = survey.take(frames), [Pause(frame, frame.f_lineno) for frame in frames]
    doubted = [differences.within(graph, it) for it, _ in (*changes, *left) if it.is_lasting]
    again, problem, unspoiled = rehearsal.run(graph, doubted, set() if doubted else constant)
    found = differences.find(again, graph) if again else []
    if any(it.is_lasting for it in found):
        _require_undone(survey, graph, pauses)
    slots = {it.slot for it in (*found, *unspoiled)}
    if lost := [pair for pair in changes if pair[0].slot in slots or (problem and doubted)]:
        return messages.steps_change(lost)
    if lost := [pair for pair in left if pair[0].slot in slots]:
        return messages.skipped_code_changes(lost)
    if problem or not found:
        return problem
    codes = [*(frame.f_code for frame in frames), *(fn.__code__ for fn in graph.functions)]
    timed = set[str]().union(*map(statements.timed_names, codes))
    found = [it for it in found if not _is_measured(it, timed, started)]
    found = [it for it in found if not differences.is_of_order(it)]  # as threads have filled it
    needed = survey.find_needed(graph, found, pauses, is_result=False)
    is_nested = survey.world._loops.depth > 1
    return _describe(needed, pauses, is_nested) if needed else None
