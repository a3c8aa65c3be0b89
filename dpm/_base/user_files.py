"""Telling the user's own modules from those of Python, of installed packages and of dpm."""

import functools
import os
import sys
import sysconfig
from types import ModuleType
from typing import Any

from dpm._base.errors import PACKAGE_FOLDER


@functools.cache
def _library_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = [paths["stdlib"], paths["purelib"], paths["platlib"], PACKAGE_FOLDER]
    return tuple(folder + os.sep for folder in folders)


def is_users_file(path: Any) -> bool:
    if not isinstance(path, str) or "site-packages" in path or "dist-packages" in path:
        return False
    return not path.startswith(_library_folders())


def file_of(module: Any) -> Any:
    """Any attribute of a lazily loaded module would load it."""
    if not issubclass(type(module), ModuleType):
        return None
    return object.__getattribute__(module, "__dict__").get("__file__")


def is_users(module_name: str | None) -> bool:
    if module_name == "__main__" or module_name not in sys.modules:
        return True
    return is_users_file(file_of(sys.modules[module_name]))
