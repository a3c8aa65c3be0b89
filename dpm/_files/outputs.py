"""What a job knows of its output files. It travels with the store."""

from dataclasses import dataclass, field

from dpm._files.appended import Marks


@dataclass
class Outputs:
    since: float = 0.0  # when the job began, or 0 if it has not
    remade: dict[str, int] = field(default_factory=dict)  # as in a Protection
    appended: Marks = field(default_factory=dict)  # as of the latest save
    opened: set[str] = field(default_factory=set)  # by world.open

    def is_empty(self) -> bool:
        return not (self.remade or self.appended or self.opened)

    def add(self, news: "Outputs") -> None:
        self.remade |= {it: max(size, self.remade.get(it, 0)) for it, size in news.remade.items()}
        self.appended = news.appended | self.appended
        self.opened |= news.opened
