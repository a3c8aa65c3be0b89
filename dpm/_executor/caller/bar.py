"""The progress bar of a ``map``, in a notebook or on standard error."""

import contextlib
import time
from collections.abc import Callable, Iterator

from dpm._cluster.caller import ipython

SECONDS = 0.1  # between two drawings
Draw = Callable[[int], object]  # takes the number of tasks that are done


@contextlib.contextmanager
def _in_notebook(total: int | None) -> Iterator[Draw]:
    from dpm._cluster.caller import screen

    done, drawn_at = 0, 0.0

    def bundle() -> dict[str, str]:
        text = f"{done:,} tasks" if total is None else f"{done:,} of {total:,} tasks"
        return screen.bar_bundle(text, done, total)

    def draw(count: int) -> None:
        nonlocal done, drawn_at
        done = count
        if time.monotonic() >= drawn_at + SECONDS:
            drawn_at = time.monotonic()
            slot.update(bundle(), raw=True)

    slot = screen.display(bundle(), display_id=True)
    try:
        yield draw
    finally:
        slot.update(bundle(), raw=True)


@contextlib.contextmanager
def _on_terminal(total: int | None) -> Iterator[Draw]:
    from tqdm import tqdm

    with tqdm(total=total, unit="task") as bar:
        yield lambda count: bar.update(count - bar.n)


def open_bar(is_shown: bool, total: int | None) -> contextlib.AbstractContextManager[Draw]:
    if not is_shown:
        return contextlib.nullcontext(lambda count: None)
    return _in_notebook(total) if ipython.is_notebook() else _on_terminal(total)
