"""Labelling the members' output by rank, and merging what several say alike."""

import collections
import time
from typing import NamedTuple

from dpm._cluster.caller.screen import Screen
from dpm._cluster.messages import Bundle, Shown
from dpm._supervisor.formatting import spell_ranks

_HOLD_SECONDS = 0.25  # that a line waits for the other members to say it too


class Text(NamedTuple):
    stream: str
    text: str


class Remark(NamedTuple):
    """A line from dpm itself, among the members' output."""

    text: str
    is_urgent: bool = True  # or only of use to somebody who has waited a while


Rank = int | None  # None for a process that has not been a member
Event = Remark | tuple[Rank, Text | Shown]
_Item = tuple[str, str]  # a stream and a line, or "shown" and the key of a bundle


class _Backlog:
    """What one rank has said that is not shown yet."""

    def __init__(self) -> None:
        self.items: collections.deque[tuple[float, _Item]] = collections.deque()
        self.counts: collections.Counter[_Item] = collections.Counter()
        self.unfinished: dict[str, tuple[float, str]] = {}  # by stream: since when, and what

    def push(self, item: _Item, now: float) -> None:
        self.items.append((now, item))
        self.counts[item] += 1

    def pop(self) -> None:
        item = self.items.popleft()[1]
        self.counts[item] -= 1
        if not self.counts[item]:
            del self.counts[item]


class OutputMerger:
    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._backlogs: dict[Rank, _Backlog] = collections.defaultdict(_Backlog)
        self._bundles: dict[str, Bundle] = {}
        self._last: list[tuple[Rank, Shown]] = []
        self._open: tuple[str, str] | None = None  # the stream and label of an unfinished line

    def add(self, rank: Rank, said: Text | Shown) -> None:
        backlog, now = self._backlogs[rank], time.monotonic()
        if isinstance(said, Shown) and said.is_last:
            self._last.append((rank, said._replace(is_last=False)))
        elif isinstance(said, Shown):
            self._bundles[key := repr(said.bundle)] = said.bundle
            backlog.push(("shown", key), now)
        else:
            since, start = backlog.unfinished.pop(said.stream, (now, ""))
            *lines, rest = (start + said.text).split("\n")
            for line in lines:
                backlog.push((said.stream, line.removesuffix("\r") + "\n"), now)
            if rest:
                backlog.unfinished[said.stream] = now if lines else since, rest

    def flush(self, size: int, is_final: bool = False) -> None:
        """Show what all ``size`` members have said, and what has waited long enough."""
        due = float("inf") if is_final else time.monotonic() - _HOLD_SECONDS
        for backlog in self._backlogs.values():
            for stream, (since, text) in list(backlog.unfinished.items()):
                if since <= due:
                    backlog.push((stream, text), since)
                    del backlog.unfinished[stream]
        while self._show_next(size, due):
            pass
        if is_final:
            self.end_line()
            last, self._last = self._last, []
            for rank, shown in last:
                self.add(rank, shown)
            while self._show_next(size, due):
                pass

    def _show_next(self, size: int, due: float) -> bool:
        heads: dict[_Item, list[Rank]] = {}
        is_overdue = False
        for rank, backlog in sorted(self._backlogs.items(), key=lambda pair: pair[0] or 0):
            if backlog.items:
                heads.setdefault(backlog.items[0][1], []).append(rank)
                is_overdue |= backlog.items[0][0] <= due
        if not is_overdue and not any(len(ranks) >= size for ranks in heads.values()):
            return False

        def cost(item: _Item) -> tuple[bool, bool]:
            """A line that another rank has further down should wait for it."""
            others = (self._backlogs[r] for head, rs in heads.items() if head != item for r in rs)
            arrived = min(self._backlogs[rank].items[0][0] for rank in heads[item])
            return any(item in backlog.counts for backlog in others), arrived > due

        item = min(heads, key=cost) if len(heads) > 1 else next(iter(heads))
        for rank in heads[item]:
            self._backlogs[rank].pop()
        self._emit(f"[{spell_ranks(heads[item])}]", *item)
        return True

    def end_line(self) -> None:
        if self._open:
            self._screen.write(self._open[0], "\n")
            self._open = None

    def _emit(self, label: str, stream: str, text: str) -> None:
        continues = self._open == (stream, label)
        if not continues:
            self.end_line()
        if stream == "shown":
            self._screen.show(label, self._bundles[text])
            return
        self._open = None if text.endswith("\n") else (stream, label)
        labelled = text.replace("\r", f"\r{label} ")  # a progress bar draws over its line
        has_label = continues or text.startswith("\r")
        self._screen.write(stream, labelled if has_label else f"{label} {labelled}")
