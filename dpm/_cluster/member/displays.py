"""A member's values and figures, in forms that a notebook can show."""

import base64
import io
import sys
from collections.abc import Callable
from typing import Any

from dpm._cluster.messages import Bundle

_RICH_METHODS = [f"_repr_{kind}_" for kind in ("mimebundle", "html", "png", "svg", "latex")]
_RICH_METHODS += ["_repr_markdown_", "_repr_jpeg_"]

# Where pyplot.show() sends figures, while the caller can show them.
publish: Callable[[Bundle], None] | None = None


def _is_figure(value: Any) -> bool:
    module = sys.modules.get("matplotlib.figure")
    return module is not None and isinstance(value, module.Figure)


def bundle(value: Any, is_rich: bool) -> Bundle:
    if is_rich and _is_figure(value):
        picture = io.BytesIO()
        value.savefig(picture, format="png", bbox_inches="tight")
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close(value)
        png = base64.b64encode(picture.getvalue()).decode()
        return {"text/plain": repr(value), "image/png": png}
    if is_rich and any(hasattr(type(value), method) for method in _RICH_METHODS):
        from IPython.core.formatters import DisplayFormatter

        formatter: Any = DisplayFormatter
        return dict(formatter().format(value)[0])
    return {"text/plain": repr(value)}


def take_figures() -> list[Bundle]:
    """Draw and close pyplot's open figures."""
    pyplot = sys.modules.get("matplotlib.pyplot")
    return [bundle(pyplot.figure(n), True) for n in pyplot.get_fignums()] if pyplot else []


def drop_figures() -> None:
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")
