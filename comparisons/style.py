"""The style of all figures. The colours are Okabe and Ito's, which colour-blind readers can tell apart."""

import functools
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from bayestwin.text import escape_controls

BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
PURPLE = "#CC79A7"
SKY = "#56B4E9"
RED = "#D55E00"
YELLOW = "#C9BC1F"
GREY = "#666666"
PALETTE = (BLUE, ORANGE, GREEN, PURPLE, SKY, RED, YELLOW, GREY)
EXACT = BLUE  # the colour of a closed form
SAMPLED = ORANGE  # the colour of a sampler's draws
MARKERS = "os^DvP*X<>"
_DPI = 120


def get_group_style(index: int) -> dict[str, Any]:
    """Return the colour and the marker of the group at `index`. The markers distinguish groups in greyscale too."""
    return {"color": PALETTE[index % len(PALETTE)], "marker": MARKERS[index % len(MARKERS)]}


def format_label(text: object, width: int = 32) -> str:
    """Return a user's `text` as a label of at most `width` characters, escaped so that it is not parsed as mathtext."""
    label = escape_controls(text)
    if len(label) > width:
        label = label[: width - 1] + "…"
    return label.replace("$", r"\$")


def get_or_create_axes(axes: Any, rows: int = 1, columns: int = 1) -> Any:
    """Return `axes`, or if it is None, those of a new pyplot figure with `rows` × `columns` panels."""
    if axes is not None:
        return axes
    from matplotlib import pyplot

    return pyplot.subplots(rows, columns, layout="constrained")[1]


@functools.cache
def _list_fonts() -> list[str]:
    """Return matplotlib's default font, and then any installed fallbacks for Chinese, Japanese and Korean."""
    cjk_fonts = ["Noto Sans CJK SC", "Noto Sans CJK JP", "PingFang SC", "Hiragino Sans GB", "Microsoft YaHei"]
    return ["DejaVu Sans", *(name for name in cjk_fonts if name in font_manager.get_font_names())]


@contextmanager
def apply_style() -> Iterator[None]:
    """Apply the style within a `with` block, and suppress two plotting warnings that need no action."""
    settings: Any = {
        "font.family": _list_fonts(),
        "font.size": 10,
        "axes.titlesize": 10,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.prop_cycle": mpl.rcsetup.cycler(color=PALETTE),
        "legend.frameon": False,
        "legend.fontsize": 9,
    }
    with mpl.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables still show the name
        warnings.filterwarnings("ignore", "Variables .* look binary")  # an ECDF shows a 0/1 response well enough
        yield


def create_offscreen_figure(rows: int, columns: int, height: float | None = None, **options: Any) -> tuple[Figure, Any]:
    """Return a figure that needs no window, `height` inches high, and its `rows` × `columns` axes.

    `options` are passed to `Figure.subplots`.
    """
    width = 6.0 if columns == 1 else 8.2
    figure = Figure((width, height or 1.2 + 2.1 * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, **options)


def add_legend_above(axes: Axes) -> None:
    """Add the legend of `axes` above the whole figure, where it hides no data."""
    handles, labels = axes.get_legend_handles_labels()
    axes.figure.legend(handles, labels, loc="outside upper center", ncols=min(len(labels), 5))


def limit_ticks(ax: Axes, dates: bool = False) -> None:
    """Limit the x ticks of `ax`, so that long labels do not overlap. With `dates`, use concise date labels."""
    if dates:
        locator = AutoDateLocator(minticks=2, maxticks=5)  # type: ignore[no-untyped-call]
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    else:
        ax.locator_params(axis="x", nbins=4)


def render_png(figure: Figure) -> bytes:
    """Return `figure` as a PNG file's bytes. The layout is computed first, as `savefig` would draw the figure twice."""
    FigureCanvasAgg(figure)
    figure.set_dpi(_DPI)
    if not figure.legends and all(ax.get_label() != "<colorbar>" for ax in figure.axes):
        figure.set_layout_engine("tight", pad=1.0)  # twice as fast, and sufficient for plain panels
    if engine := figure.get_layout_engine():
        engine.execute(figure)
    figure.set_layout_engine(None)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=_DPI, metadata={"Software": None})
    return buffer.getvalue()
