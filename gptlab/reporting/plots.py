"""Charts as PNG, drawn by matplotlib with no window and no global state left changed."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from gptlab.errors import printable
from gptlab.units import format_count

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlesize": 11,
    "font.size": 9,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "text.parse_math": False,  # a folder's name may have dollar signs
    "text.usetex": False,
}
_MOST_POINTS = 2000
_LEAST_SPAN = 0.02  # as a share of an axis's largest value, or rounding would look like a trend
_DPI = 120
SIGNATURE = b"tEXtSoftware\0gptlab"  # how a PNG holds the metadata that `_png` gives it


@dataclass(frozen=True)
class Line:
    label: str
    x: Sequence[Any]  # numbers, or the names of categories
    y: Sequence[float]
    colour: int = 0
    style: str = "-"  # as matplotlib writes it
    faint: bool = False


@dataclass(frozen=True)
class Bars:
    title: str
    values: Mapping[str, float]
    label: Callable[[float], str]
    ranges: Mapping[str, tuple[float, float]] | None = None


def line_chart(
    title: str,
    x_label: str,
    lines: Sequence[Line],
    *,
    from_zero: bool = False,
    shares: bool = False,
    log_x: bool = False,
) -> bytes:
    """With `shares`, the vertical axis runs from 0% to 100%."""
    with _figure(5.4, 3.3) as figure:
        figure.subplots_adjust(left=0.12, right=0.97, bottom=0.14, top=0.9)
        axes = figure.add_subplot(title=title, xlabel=x_label)
        drawn = []
        for line in lines:
            x, y = _thinned(line.x), _thinned(line.y)
            look: dict[str, Any] = {
                "color": COLOURS[line.colour % len(COLOURS)],
                "alpha": 0.4 if line.faint else 1,
            }
            drawn += axes.plot(x, y, "o" if len(x) == 1 else line.style, linewidth=1.4, markersize=4, **look)
        xs = sorted({x for line in lines for x in line.x})
        if log_x:
            axes.set_xscale("log")
            axes.minorticks_off()
            axes.set_xticks(xs)
        if not isinstance(xs[0], str):
            axes.xaxis.set_major_formatter(_tick)
        axes.yaxis.set_major_formatter(_tick)
        if shares:
            axes.set_ylim(0, 1.05)
            axes.yaxis.set_major_formatter("{x:.0%}")
        elif from_zero:
            axes.set_ylim(0, 1.15 * max(max(line.y) for line in lines) or 1)
        low, high = axes.get_ylim()
        if (lacking := _LEAST_SPAN * abs(high) - (high - low)) > 0:
            axes.set_ylim(low - lacking / 2, high + lacking / 2)
        axes.grid()
        labels = {
            curve: printable(line.label) for curve, line in zip(drawn, lines, strict=True) if line.label
        }
        if labels:
            axes.legend(list(labels), list(labels.values()))
        return _png(figure)


def bar_charts(rows: Sequence[Sequence[Bars]], title: str = "") -> bytes:
    """The charts in a row share their names, which are written once."""
    heights, columns = [0.9 + 0.27 * len(row[0].values) for row in rows], max(map(len, rows))
    height = sum(heights) + (0.4 if title else 0)
    with _figure(2.4 + 3 * columns, max(3.3, height), "constrained") as figure:
        grid = figure.add_gridspec(len(rows), columns, height_ratios=heights)
        for number, row in enumerate(rows):
            for column, bars in enumerate(row):
                _draw_bars(figure.add_subplot(grid[number, column]), bars, list(row[0].values), column)
        if title:
            figure.suptitle(title, x=0.01, ha="left")
        return _png(figure)


def _draw_bars(axes: "Axes", bars: Bars, names: list[str], column: int) -> None:
    most = 0.0
    for place, name in enumerate(names):
        if (value := bars.values.get(name)) is not None:
            low, high = (bars.ranges or {}).get(name, (value, value))
            axes.barh(place, value, color=COLOURS[column], height=0.7)
            axes.hlines(place, low, high, color="black", linewidth=1)
            axes.text(max(high, 0), place, " " + bars.label(value), va="center")
            most = max(most, high)
    axes.set(title=printable(bars.title), xticks=[], ylim=(len(names) - 0.5, -0.5))
    axes.set_xlim(right=1.3 * most or 1)
    axes.set_yticks(range(len(names)), ["" if column else printable(name) for name in names])
    axes.spines["bottom"].set_visible(False)


@contextmanager
def _figure(width: float, height: float, layout: Literal["constrained"] | None = None) -> Iterator["Figure"]:
    logging.getLogger("matplotlib").setLevel(logging.ERROR)  # it announces its font cache
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # matplotlib warns of glyphs that the font lacks
        yield Figure((width, height), dpi=_DPI, layout=layout)


def _png(figure: "Figure") -> bytes:
    figure.savefig(content := io.BytesIO(), format="png", metadata={"Software": "gptlab"})
    return content.getvalue()


def _tick(value: float, _place: object) -> str:
    return format_count(value) if value >= 1e3 else f"{value:.4g}"


def _thinned(values: Sequence[Any]) -> Sequence[Any]:
    every = len(values) // _MOST_POINTS + 1
    return values[::-1][::every][::-1]  # counted from the end, so that the last value is kept
