"""The kinds of declared data. Each module or package here is one, and names its class ``KIND``."""

import importlib
import pkgutil
from typing import Any

from dpm._data.kind import Kind

# Every process must take the kinds in the same order, since their methods are collective.
_MODULES = sorted(module.name for module in pkgutil.iter_modules(__path__))
KINDS: list[type[Kind[Any]]] = [importlib.import_module(f".{m}", __name__).KIND for m in _MODULES]
