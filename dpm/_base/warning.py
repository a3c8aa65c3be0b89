"""Warning at the user's own line of something that may or may not matter."""

import os
import sys
import warnings

from dpm._base.errors import PACKAGE_FOLDER


def warn(text: str) -> None:
    """Warn, but never raise, whatever the filters say: the run may well be right."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE_FOLDER + os.sep):
        frame, level = frame.f_back, level + 1
    try:
        warnings.warn(f"dpm: {text}", RuntimeWarning, stacklevel=level)
    except RuntimeWarning as warning:
        warnings.showwarning(warning, RuntimeWarning, frame.f_code.co_filename, frame.f_lineno)
