"""Follows a LAMMPS input, to list the commands that a launch would execute.

A value that only LAMMPS can know stands as its formula in braces. Where a condition has one, the
commands of every branch are listed.
"""

from __future__ import annotations

import ast
import itertools
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

_QUOTED = r'"""[\s\S]*?"""|"[^"]*"|\'[^\']*\''
_REFERENCE = r"\$\{(\w+)\}|\$\(((?:[^()]|\((?:[^()]|\([^()]*\))*\))*)\)|\$(\w)"
IS_FILE = re.compile(r"is_file\(\s*([^()]*?)\s*\)")
_MOST_DEPTH = 16  # of included files, as in LAMMPS
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.USub: operator.neg,
    ast.Mult: operator.mul, ast.Div: operator.truediv, ast.Not: operator.not_,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.And: lambda *each: all(each), ast.Or: lambda *each: any(each),
}  # fmt: skip


class Command(NamedTuple):
    words: list[str]
    place: str  # its file and line

    def __str__(self) -> str:
        return f"`{' '.join(self.words)}` ({self.place})"


def _compute(node: ast.AST, takes_words: bool) -> Any:
    match node:
        case ast.Constant(value=int() | float() as number):
            return float(number)
        case ast.Name(id=word) if takes_words:
            return word
        case ast.UnaryOp(op=op, operand=operand):
            operands = [operand]
        case ast.BinOp(op=op, left=left, right=right) | ast.Compare(left, [op], [right]):
            operands = [left, right]
        case ast.BoolOp(op=op, values=operands):
            pass
        case _:
            raise ValueError(node)
    return _OPERATORS[type(op)](*(_compute(it, takes_words) for it in operands))


def evaluate(formula: str, takes_words: bool = False) -> float | None:
    """Return None if it is more than arithmetic and logic. Only a condition compares words."""
    text = re.sub("!(?!=)", " not ", formula).replace("&&", " and ").replace("||", " or ")
    try:
        return float(_compute(ast.parse(text.strip(), mode="eval").body, takes_words))
    except (SyntaxError, ValueError, KeyError, TypeError, ArithmeticError, RecursionError):
        return None


def _read_lines(path: str) -> list[tuple[str, str]]:
    """Return each command's text and place."""
    try:
        content = Path(path).read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise ValueError(f"cannot read the LAMMPS input {path}: {error.strerror}") from None
    lines, text, first = [], "", 1
    for number, line in enumerate([*content.split("\n"), ""], 1):
        text += line.rstrip()
        if text.endswith("&"):
            text = text[:-1]
        elif text.count('"""') % 2:
            text += "\n"
        else:
            lines.append((text, f"{path}, line {first}"))
            text, first = "", number + 1
    return lines


def list_printed(commands: list[Command]) -> set[str]:
    """Return the files that those commands write by ``print``."""
    prints = (it.words[2:] for it in commands if it.words[0] == "print")
    pairs = (pair for words in prints for pair in itertools.pairwise(words))
    return {name for keyword, name in pairs if keyword in ("file", "append")}


class _Jump(Exception):
    """With a file and a label, or with neither for ``quit``."""


class _Reader:
    def __init__(
        self, variables: dict[str, str], is_file: Callable[[str], bool | None], printed: set[str]
    ) -> None:
        self.commands: list[Command] = []
        self._printed = printed
        self._texts, self._is_file = dict(variables), is_file
        self._formulas: dict[str, str] = {}
        self._labels: dict[tuple[str, str], int] = {}  # each with the commands before it

    def _find_value(self, formula: str, depth: int = 0) -> str:
        def test_file(found: re.Match[str]) -> str:
            if "$" in found[1]:
                raise ValueError(
                    f"LAMMPS never finds {found[0]} within quotes or $(), because it does not "
                    f"substitute there. Write, without quotes: variable found equal {found[0]}"
                )
            exists = self._is_file(found[1])
            return found[0] if exists is None else str(int(exists))

        text = IS_FILE.sub(test_file, formula.partition(":")[0])
        if depth < _MOST_DEPTH:
            text = re.sub(r"\bv_(\w+)", lambda it: f"({self._look_up(it[1], depth + 1)})", text)
        number = evaluate(text)
        return "{" + "".join(text.split()) + "}" if number is None else f"{number:.15g}"

    def _look_up(self, name: str, depth: int = 0) -> str:
        if name in self._formulas:
            return self._find_value(self._formulas[name], depth)
        return self._texts.get(name, f"{{{name}}}")

    def _substitute(self, text: str) -> str:
        def replace(found: re.Match[str]) -> str:
            if found[2] is not None:
                return self._find_value(found[2])
            return self._look_up(found[1] or found[3]) if found[1] or found[3] else found[0]

        return re.sub(f"{_QUOTED}|{_REFERENCE}", replace, text)

    def _split(self, text: str) -> list[str]:
        text = re.sub(rf"({_QUOTED})|#[\s\S]*", lambda found: found[1] or "", text)
        words = re.findall(rf"{_QUOTED}|\S+", self._substitute(text))
        return [it.strip(it[0]) if it[0] in "\"'" else it for it in words]

    def _define(self, name: str, style: str = "", value: str = "", *_: str) -> None:
        if style == "delete":
            self._texts.pop(name, None)
            self._formulas.pop(name, None)
        elif style == "equal":
            self._formulas[name] = value
        elif style == "index":  # which the command line overrides
            self._texts.setdefault(name, value)
        elif style == "string":
            self._texts[name] = self._substitute(value)
        elif style == "getenv":
            self._texts[name] = os.environ.get(value, "")

    def _choose(self, words: list[str]) -> Iterator[tuple[str, bool]]:
        """Yield the commands of an ``if`` that may be executed, each with whether it must be."""
        is_sure, value, rest = True, None, iter(words)
        for word in rest:
            if word in ("if", "elif", "else"):
                if value:
                    return
                condition = "1" if word == "else" else self._substitute(next(rest, ""))
                value = evaluate(condition, takes_words=True)
                is_sure &= value is not None
            elif word != "then" and value != 0:
                yield word, is_sure

    def _execute(self, text: str, place: str, path: str, depth: int, is_sure: bool = True) -> None:
        match words := self._split(text):
            case []:
                return
            case ["if", *_]:
                for branch, is_taken in self._choose(words):
                    self._execute(branch, place, path, depth, is_sure and is_taken)
                return
            case ["include", name, *_] if name not in self._printed | list_printed(self.commands):
                if depth >= _MOST_DEPTH:
                    raise ValueError(f"{place}: the files include one another without end")
                self.follow(name, depth + 1)
            case ["variable", name, *definition]:
                self._define(name, *definition)
            case ["label", label]:
                self._labels[path, label] = len(self.commands)
            case ["jump", name, *label]:
                goal = path if name == "SELF" else name, "".join(label[:1])
                if goal in self._labels:  # a loop, of which a second turn shows enough
                    self.commands += self.commands[self._labels[goal] :]
                elif is_sure:
                    raise _Jump(*goal)
            case ["quit", *_] if is_sure:
                raise _Jump
        self.commands.append(Command(words, place))

    def follow(self, path: str, depth: int = 0) -> None:
        label = ""
        while True:
            lines = iter(_read_lines(path))
            self._labels.setdefault((path, ""), len(self.commands))
            if label and any(self._split(text) == ["label", label] for text, _ in lines):
                self._labels[path, label] = len(self.commands)
            self._labels.setdefault((path, label), len(self.commands))
            try:
                for text, place in lines:
                    self._execute(text, place, path, depth)
                return
            except _Jump as jump:
                if not jump.args:
                    return
                path, label = jump.args


def list_commands(
    path: str,
    variables: dict[str, str],
    is_file: Callable[[str], bool | None],
    printed: Iterable[str] = (),
) -> list[Command]:
    """``is_file`` returns None where it cannot tell. Files that LAMMPS prints are not followed."""
    reader = _Reader(variables, is_file, set(printed))
    reader.follow(path)
    return reader.commands
