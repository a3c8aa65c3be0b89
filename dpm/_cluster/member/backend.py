"""The matplotlib backend of a cluster's members."""

from typing import Any

from dpm._cluster.member import displays
from matplotlib.backends.backend_agg import FigureCanvasAgg

FigureCanvas = FigureCanvasAgg


def show(*args: Any, **kwargs: Any) -> None:
    if displays.publish:
        for figure in displays.take_figures():
            displays.publish(figure)
