"""What dpm must know of a program, from the user's flags or from a preset."""

import re
from collections.abc import Sequence
from typing import NamedTuple


class ProgressSource(NamedTuple):
    path: str
    pattern: re.Pattern[str]  # its first group is the step, and any second one the last step
    steps: int | None = None  # the last step, if that is known beforehand


class Application(NamedTuple):
    command: list[str]
    restart_files: Sequence[str] = ()  # patterns, as for a shell
    stop_signal: int | None = None
    stop_file: str | None = None
    done_file: str | None = None
    resume_args: Sequence[str] = ()
    before_launch: Sequence[str] = ()
    progress: ProgressSource | None = None
    save_seconds: float = 3600.0
    guards_output: bool = False  # whether the program itself never overwrites any

    @property
    def saves_on_request(self) -> bool:
        return bool(self.stop_signal or self.stop_file)
