"""Reading the user's arguments for sbatch as sbatch will, as far as they matter to dpm."""

from collections.abc import Iterator, Sequence

_ONE_NODE = "dpm asks for each node with a job of its own"
_NO_JOB = "sbatch would not report a job at once"
_FORBIDDEN = {
    "array": _ONE_NODE,
    "nodes": _ONE_NODE,
    "wrap": "dpm gives the job its command",
    "job-name": "dpm finds its jobs by their name. Use --comment",
    "clusters": "one launch cannot span clusters",
    "uid": "dpm could not cancel another user's jobs",
    "export-file": "dpm gives the job its environment",
    **dict.fromkeys(["wait", "test-only", "quiet", "help", "usage", "version"], _NO_JOB),
}
_COUNTS = "ntasks", "ntasks-per-node", "cpus-per-task"
_WITHOUT_VALUE = [  # or with one only after "="
    *["contiguous", "exclusive", "get-user-env", "help", "hold", "ignore-pbs", "nice", "no-kill"],
    *["no-requeue", "overcommit", "oversubscribe", "parsable", "propagate", "quiet", "reboot"],
    *["requeue", "spread-job", "test-only", "usage", "use-min-nodes", "verbose", "version", "wait"],
]
_ALIASES = {"tasks-per-node": "ntasks-per-node", "cluster": "clusters"}
_KNOWN = [*_FORBIDDEN, *_COUNTS, *_WITHOUT_VALUE, *_ALIASES, "exclude", "export", "partition"]
_LETTERS = {
    "a": "array",
    "c": "cpus-per-task",
    "h": "help",
    "H": "hold",
    "J": "job-name",
    "k": "no-kill",
    "M": "clusters",
    "n": "ntasks",
    "N": "nodes",
    "O": "overcommit",
    "p": "partition",
    "Q": "quiet",
    "s": "oversubscribe",
    "v": "verbose",
    "V": "version",
    "W": "wait",
    "x": "exclude",
}


def _in_full(name: str) -> str:
    """sbatch takes any start of a name that no other name shares."""
    meant = {_ALIASES.get(known, known) for known in _KNOWN if known.startswith(name)}
    return meant.pop() if len(meant) == 1 else name


def _named_in(word: str) -> Iterator[tuple[str, str]]:
    """The options in one word, each with the value that is attached to it."""
    if word.startswith("--"):
        name, _, value = word[2:].partition("=")
        yield _in_full(name), value
        return
    for place, letter in enumerate(word[1:], 2):
        name = _LETTERS.get(letter, letter)
        if name not in _WITHOUT_VALUE:
            yield name, word[place:]
            return
        yield name, ""


def _check(word: str, name: str, value: str) -> None:
    if name in _FORBIDDEN and not (name == "nodes" and value in ("1", "1-1")):
        raise ValueError(f"the arguments for sbatch cannot have {word}: {_FORBIDDEN[name]}")
    if name in _COUNTS and not (value.isdecimal() and int(value) > 0):
        raise ValueError(f"sbatch's --{name} must be a positive whole number, not {value!r}")


def read(arguments: Sequence[str]) -> dict[str, str]:
    """Return the options by their long names. Raises ValueError at one that dpm cannot allow."""
    options, words = {}, list(arguments)
    if any("\0" in word for word in words):
        raise ValueError("the arguments for sbatch cannot have a null character")
    while words:
        word = words.pop(0)
        if not word.startswith("-") or word in ("-", "--"):
            raise ValueError(
                f"the arguments for sbatch must all be options, such as --time=30, not {word!r}"
            )
        for name, value in _named_in(word):
            is_open = not value and "=" not in word and name not in _WITHOUT_VALUE
            if is_open and words and not words[0].startswith("-"):
                value = words.pop(0)
            _check(word, name, value)
            options[name] = value
    return options
