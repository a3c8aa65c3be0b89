"""Following assignments."""

import ast
import inspect
from types import ModuleType
from typing import Any

from dpm._fingerprint.declared import memory_of
from dpm._fingerprint.flow.expressions import Expressions, item_slot, view_of
from dpm._fingerprint.flow.usage import Write, kind_of_write
from dpm._fingerprint.flow.values import (
    CLOCK,
    UNKNOWN,
    Instance,
    Method,
    Within,
    is_abstract,
    is_constant,
)
from dpm._fingerprint.nodes import ABSENT, Slot, attributes_of


class Assignments(Expressions):
    def _slot_of(self, holder: Any, name: str) -> Slot | None:
        if is_abstract(holder) and type(holder) is not Instance:
            return None
        return id(vars(holder) if isinstance(holder, ModuleType) else holder), f".{name}"

    def _assign_attribute(self, holder: Any, name: str, value: Any) -> None:
        kind = holder.kind if type(holder) is Instance else type(holder)
        found = inspect.getattr_static(kind, name, None)
        if isinstance(found, property):
            self.call(Method(holder, name, found.fset), [value], {})
        elif (slot := self._slot_of(holder, name)) and not kind.__module__.startswith("dpm._data"):
            self.usage.store(slot, value)
        else:
            self.use(value)
            self.usage.change(holder, kind_of_write(value))

    def _assign_item(self, holder: Any, index: Any, value: Any) -> None:
        kind, array = kind_of_write(value), memory_of(holder)
        self.use(index)
        if found := item_slot(holder, index):
            self.usage.store(found[0], value)
            return
        self.use(value)
        if array is not None and (view := view_of(array, index)) is not None:
            self.usage.overwrite(view, kind)
        elif type(index) is slice and index == slice(None):
            self.usage.overwrite(holder, kind)
        else:
            self.usage.change(holder, kind)

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.usage.store(self.scope.find(target.id)[0], value)
        elif isinstance(target, ast.Attribute):
            self._assign_attribute(self.evaluate(target.value), target.attr, value)
        elif isinstance(target, ast.Subscript):
            self._assign_item(self.evaluate(target.value), self.evaluate(target.slice), value)
        elif isinstance(target, ast.Starred):
            self.assign(target.value, value)
        elif isinstance(target, (ast.Tuple, ast.List)):
            is_plain = not any(isinstance(it, ast.Starred) for it in target.elts)
            items = [self.item(value, n if is_plain else UNKNOWN) for n in range(len(target.elts))]
            for part, item in zip(target.elts, items, strict=True):
                self.assign(part, item)

    def update(self, target: ast.expr, value: Any) -> None:
        """Follow `target += value`. That alone is no read: nothing may ever look at the sum."""
        self.use(value)
        kind = Write.COUNT if is_constant(value) else kind_of_write(value)
        holder = self.evaluate(getattr(target, "value", None))
        found: tuple[Slot, Any] | None = None
        if isinstance(target, ast.Name):
            found = self.scope.find(target.id)
        elif isinstance(target, ast.Attribute) and (slot := self._slot_of(holder, target.attr)):
            own = vars(holder) if isinstance(holder, (ModuleType, type)) else attributes_of(holder)
            if isinstance(inspect.getattr_static(type(holder), target.attr, None), property):
                self.usage.change(self.attribute(holder, target.attr), kind)
                self._assign_attribute(holder, target.attr, UNKNOWN)
                return
            found = slot, own.get(target.attr, ABSENT)
        elif isinstance(target, ast.Subscript):
            self.use(index := self.evaluate(target.slice))
            found = item_slot(holder, index)
            if (array := memory_of(holder)) is not None and (
                view := view_of(array, index)
            ) is not None:
                holder = view
        if found is None:
            self.usage.change(holder, kind)
            return
        slot, written = found[0], self.usage.written or {}
        present = written.get(slot, found[1])
        if memory_of(present) is not None or type(present) in (list, Within):
            self.usage.change(present, kind)
        elif slot in written:
            self.use(present)
            self.usage.store(slot, CLOCK if CLOCK in (present, value) else UNKNOWN)
        else:
            self.usage.change(present, kind) if not is_constant(present) else None
        self.usage.note(slot, kind)
        if isinstance(target, ast.Subscript):
            self.usage.note(slot[0], kind)
