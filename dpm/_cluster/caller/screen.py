"""Where a command's output and progress go: a notebook's cell, or the standard streams."""

import html
import sys
from typing import Any

from dpm._cluster.caller.ipython import is_notebook, name_cells
from dpm._cluster.messages import Bundle
from dpm._data.history import Change
from dpm._link.messages import Position, View
from dpm._run import progress
from dpm._supervisor.formatting import plural


def display(bundle: Bundle, **options: Any) -> Any:
    import IPython.display

    show: Any = IPython.display.display
    return show(bundle, raw=True, **options)


def bar_bundle(text: str, done: int, total: int | None) -> Bundle:
    extent = f' value="{done}" max="{total}"' if total else ""
    bar = f'<progress{extent} style="width:10em;vertical-align:middle"></progress>'
    return {"text/plain": text, "text/html": f"<div>{bar} {html.escape(text)}</div>"}


def _loop_bundle(position: Position, view: View, changes: list[Change], is_final: bool) -> Bundle:
    total = "" if position.steps is None else f" of {position.steps:,}"
    has_stopped = is_final and position.step != position.steps  # a bar would seem to be stuck
    where = f"{'ended at ' * has_stopped}step {position.step:,}{total}"
    text = f"{position.loop}: {where} on {plural(view.size, 'member')}"
    for change in changes[-1:]:
        text += (
            f" (from {change.old_size} at step {change.step:,}, paused {change.pause * 1e3:.1f} ms)"
        )
    if has_stopped:
        return {"text/plain": text, "text/html": f"<div>{html.escape(text)}</div>"}
    return bar_bundle(text, position.step, position.steps)


class Screen:
    def __init__(self, first_change: int) -> None:
        self._first_change = first_change
        self._is_notebook = is_notebook()
        self._pending: list[tuple[str, list[str]]] = []
        self._slot: Any = None  # the notebook's bar
        self._bar: progress.Bar | None = None
        self._drawn: tuple[Position, View] | None = None

    def reserve_bar(self) -> None:
        """Put the bar into the cell that is running now, however late it is drawn."""
        if self._is_notebook:
            self._slot = display({"text/plain": "", "text/html": ""}, display_id=True)

    def write(self, stream: str, text: str) -> None:
        if self._pending and self._pending[-1][0] == stream:
            self._pending[-1][1].append(text)
        else:
            self._pending.append((stream, [text]))

    def flush(self) -> None:
        pending, self._pending = self._pending, []
        for stream, texts in pending:
            text = name_cells("".join(texts)) if stream == "stderr" else "".join(texts)
            print(text, end="", file=getattr(sys, stream), flush=True)

    def show(self, label: str, bundle: Bundle) -> None:
        plain = bundle.get("text/plain", "")
        text = label + ("\n" if "\n" in plain else " ") + plain
        if not self._is_notebook:
            self.write("stdout", text + "\n")
            return
        self.flush()
        if bundle.keys() == {"text/plain"}:
            display({"text/plain": text})
        else:
            display({"text/plain": label})
            display(bundle)

    def draw_progress(self, position: Position, view: View, is_final: bool = False) -> None:
        if position.loop is None or (is_final and self._drawn is None and self._slot is None):
            return
        changes = [Change(*change) for change in view.history[self._first_change :][-1:]]
        if self._is_notebook and (is_final or self._drawn != (position, view)):
            bundle = _loop_bundle(position, view, changes, is_final)
            if self._slot is None:
                self._slot = display(bundle, display_id=True)
            else:
                self._slot.update(bundle, raw=True)
        elif not self._is_notebook and (self._bar or progress.is_visible()):
            self._draw_on_terminal(position, view, changes)
            if is_final and self._bar:
                self._bar.close(position.step, resumes=False)
        self._drawn = position, view

    def _draw_on_terminal(self, position: Position, view: View, changes: list[Change]) -> None:
        bar = self._bar = self._bar or progress.Bar()
        old, old_view = self._drawn or (Position(), view)
        is_resized = old_view.generation != view.generation
        if old.loop != position.loop or is_resized:
            bar.close(old.step, resumes=old.loop == position.loop)
            bar.members = view.size
            change = changes[0] if changes and is_resized else None
            bar.open(position.loop or "", position.step, position.steps, change)
        bar.update(position.step)
