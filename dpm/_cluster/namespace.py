"""A member's lasting variables, and the code that builds them."""

from __future__ import annotations

import ast
import contextlib
import functools
import types
from typing import Any

from .._swaps import call_function
from .messages import Cell, Put
from .shipping import Importer, remember_source

Prelude = list[Cell | Put]  # what runs again after each resize, in order


def add_to_prelude(prelude: Prelude, step: Cell | Put) -> None:
    if isinstance(step, Put):
        prelude[:] = [old for old in prelude if not isinstance(old, Put) or old.name != step.name]
    else:
        for i, old in enumerate(prelude):
            if isinstance(old, Cell) and (
                old.setup_key == step.setup_key or old.source == step.source
            ):
                prelude[i] = step
                return
    prelude.append(step)


def _split(cell: Cell) -> tuple[types.CodeType, types.CodeType | None]:
    """Compile the cell, and apart from it the last expression if its value is to show."""
    tree, last = ast.parse(cell.source, cell.filename), None
    if tree.body and isinstance(final := tree.body[-1], ast.Expr):
        line = cell.source.split("\n")[(final.end_lineno or 1) - 1].encode()
        if not line[final.end_col_offset :].lstrip().startswith(b";"):
            tree.body.pop()
            last = compile(ast.Expression(final.value), cell.filename, "eval", dont_inherit=True)
    return compile(tree, cell.filename, "exec", dont_inherit=True), last


class Namespace:
    def __init__(self) -> None:
        self.module = types.ModuleType("__main__")
        self.variables = vars(self.module)
        self.importer = Importer(self.variables)
        self._received: dict[str, bytes] = {}

    def execute(self, cell: Cell) -> Any:
        """Run the cell, and return the value of its last expression."""
        if cell.definitions:
            self.importer.define(self.importer.unpack(cell.definitions)[0])
        remember_source(cell.filename, [f"{line}\n" for line in cell.source.split("\n")])
        body, last = _split(cell)
        call_function(exec, body, self.variables)
        return last and call_function(eval, last, self.variables)

    def put(self, put: Put) -> None:
        self.variables[put.name] = self.importer.unpack(put.parcel)[0]
        self._received[put.name] = put.parcel

    def get(self, name: str) -> bytes | None:
        first, *attributes = name.split(".")
        if first not in self.variables:
            return None
        value = functools.reduce(getattr, attributes, self.variables[first])
        return self.importer.pack(name, value)

    def replay(self, prelude: Prelude) -> None:
        """Bring a newcomer up to date, and give every member fresh handles."""
        # Set-up code sees the latest values on newcomers, as it does on survivors.
        puts = [step for step in prelude if isinstance(step, Put)]
        for put in puts:
            if self._received.get(put.name) != put.parcel:
                with contextlib.suppress(Exception):  # it may need set-up code first
                    self.put(put)
        before = {put.name: self.variables.get(put.name) for put in puts}
        for step in prelude:
            if isinstance(step, Cell):
                self.execute(step)
            elif (
                self._received.get(step.name) != step.parcel
                or self.variables.get(step.name) is not before[step.name]
            ):
                self.put(step)
