"""Charts, as blocks of a page."""

import io
import math
import re
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from markupsafe import Markup

from sealrun.errors import needs_extra
from sealrun.reports.page import Block, text

with needs_extra("report", "A report"):
    import matplotlib.style
    from matplotlib import colormaps
    from matplotlib.axes import Axes
    from matplotlib.colors import to_hex
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

COLOURS = ["#1f5fa8", "#d9480f", "#23803f", "#8540a8", "#b87a00", "#0b8794", "#d6449b", "#6b4226"]
_INK, _FAINT, _GREY, _GRID, _PAPER, _BAD = "#1c2530", "#5b6673", "#9aa4af", "#e9ecf0", "#ffffff", "#bb2d2d"
_VARIABLES = {colour: f"line{place}" for place, colour in enumerate(COLOURS)}
_VARIABLES |= {_INK: "ink", _FAINT: "faint", _GREY: "grey", _GRID: "grid", _PAPER: "paper", _BAD: "bad"}
"""The name that page.css has for each colour, by which a chart follows a dark page."""
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "sealrun",
    "text.parse_math": False,  # a user's "$" is a dollar
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], _INK),
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": _GRID,
}


@dataclass(frozen=True)
class Series:
    label: str
    x: Sequence[float]
    y: Sequence[float]
    low: Sequence[float] | None = None
    high: Sequence[float] | None = None
    """With `low`, a band around the line."""
    joined: bool = True
    """False draws the points alone."""
    colour: int | None = None
    """Its place in COLOURS, if that is not its place in the chart."""
    faint: bool = False
    """Thin and grey, as one of a crowd."""


@dataclass(frozen=True)
class Estimate:
    label: str
    value: float
    low: float | None = None
    high: float | None = None


def line_chart(
    title: str,
    x_label: str,
    series: Sequence[Series],
    *,
    marks: Sequence[float] = (),
    spans: Sequence[tuple[str, float, float]] = (),
    ticks: Sequence[str] | None = None,
    logarithmic: bool = False,
    legend: bool = True,
) -> Block:
    """`marks` are dashed vertical lines, `spans` are named ranges of x, and `ticks` name x = 0, 1, 2, ..."""
    if not (series := [line for line in series if line.x]):
        return None
    with _axes(5.4, 2.9) as axes:
        handles = [_draw(axes, line, place) for place, line in enumerate(series)]
        if logarithmic:
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.minorticks_off()
        crowded = any(len(name) > 70 * (end - start) / spans[-1][2] for name, start, end in spans)
        for place, (name, start, end) in enumerate(spans):
            axes.axvspan(start, end, color=COLOURS[0], alpha=0.07 * (place % 2), linewidth=0)
            top = axes.get_xaxis_transform()
            axes.text(
                (start + end) / 2,
                1.01,
                _short(name, 18),
                transform=top,
                rotation=40 * crowded,
                ha="left" if crowded else "center",
                va="bottom",
                size=7.5,
                color=_FAINT,
            )
        for mark in marks:
            axes.axvline(mark, color=_BAD, linestyle="--", linewidth=0.9)
        if ticks is None:
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
        else:
            slanted: dict[str, Any] = {"rotation": 30, "ha": "right"} if sum(map(len, ticks)) > 55 else {}
            axes.set_xticks(range(len(ticks)), [_short(tick, 24) for tick in ticks], **slanted)
        if legend and len(series) > 1:
            axes.legend(handles, [_short(line.label, 40) for line in series], framealpha=0.85, edgecolor="none")
        axes.set_xlabel(_short(x_label, 70))
        return _block(title, axes)


def interval_chart(title: str, x_label: str, estimates: Sequence[Estimate]) -> Block:
    """Differences with their intervals, one a line, against zero. An interval that holds zero is grey."""
    if not estimates:
        return None
    labels = [textwrap.fill(_short(estimate.label, 140), 70) for estimate in estimates]
    lines = 1 + max(label.count("\n") for label in labels)
    with _axes(10, 0.7 + (0.08 + 0.15 * lines) * len(estimates)) as axes:
        for place, estimate in enumerate(estimates):
            low, high = estimate.low, estimate.high
            # Equal differences give an interval of no width, which proves nothing.
            clear = low is not None and high is not None and low * high > 0 and not math.isclose(low, high)
            colour = COLOURS[0] if clear else _GREY
            if low is not None and high is not None:
                axes.plot([low, high], [place, place], color=colour, linewidth=1.6)
            axes.plot(estimate.value, place, "o", color=colour, markersize=4.5)
        axes.axvline(0, color=_INK, linewidth=0.9)
        axes.set_yticks(range(len(labels)), labels)
        axes.set_ylim(len(labels) - 0.4, -0.6)
        axes.set_xlabel(_short(x_label, 70))
        return _block(title, axes)


def heat_map(
    title: str, rows: Sequence[str], columns: Sequence[str], cells: Mapping[tuple[int, int], float], best: float
) -> Markup:
    """A table of `cells`, by (row, column). Shades go by rank, so that one bad run cannot flatten the rest."""
    ranked = sorted(set(cells.values()), key=lambda value: abs(value - best))

    def cell(value: float | None) -> Markup:
        if value is None:
            return Markup("<td>–</td>")
        depth = 0.85 - 0.8 * ranked.index(value) / max(len(ranked) - 1, 1)
        shade, ink = to_hex(colormaps["Blues"](depth)), "#fff" if depth > 0.65 else "#1c2530"
        frame = Markup('<td class="{}" style="background:{};color:{}">{}</td>')
        return frame.format("best" if value == best else "", shade, ink, text(value))

    head = Markup().join(Markup('<th scope="col">{}</th>').format(name) for name in columns)
    body = Markup().join(
        Markup('<tr><th scope="row">{}</th>{}</tr>').format(
            name, Markup().join(cell(cells.get((row, column))) for column in range(len(columns)))
        )
        for row, name in enumerate(rows)
    )
    grid = Markup('<div class="scroll"><table class="heat"><tr><td></td>{}</tr>{}</table></div>').format(head, body)
    return _figure(title, grid)


def thinned(label: str, x: Sequence[float], y: Sequence[float], points: int = 500) -> Series:
    """A long curve as the means of its stretches, in a band from their least to their most: spikes still show."""
    if len(x) <= points:
        return Series(label, x, y)
    width = math.ceil(len(x) / points)
    stretches = [y[start : start + width] for start in range(0, len(y), width)]
    ends = [x[min(start + width, len(x)) - 1] for start in range(0, len(x), width)]
    means = [sum(stretch) / len(stretch) for stretch in stretches]
    return Series(label, ends, means, list(map(min, stretches)), list(map(max, stretches)))


@contextmanager
def _axes(width: float, height: float) -> Iterator[Axes]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, with its own fonts
        yield Figure(figsize=(width, height), layout="constrained").subplots()


def _draw(axes: Axes, line: Series, place: int) -> Any:
    colour = _GREY if line.faint else COLOURS[(place if line.colour is None else line.colour) % len(COLOURS)]
    if line.low is not None and line.high is not None:
        axes.fill_between(line.x, line.low, line.high, color=colour, alpha=0.16, linewidth=0)
    marker = "o" if (len(line.x) <= 40 and not line.faint) or not line.joined else ""
    width, opacity = (0, 0.7) if not line.joined else (0.7, 0.7) if line.faint else (1.4, 1)
    return axes.plot(line.x, line.y, color=colour, linewidth=width, alpha=opacity, marker=marker, markersize=3.5)[0]


def _block(title: str, axes: Axes) -> Markup:
    file = io.StringIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    _, opening, rest = re.split(r"(<svg [^>]*>)", file.getvalue(), maxsplit=1)
    # Inside HTML the namespaces are implied, and the groups' ids would repeat from chart to chart.
    size = Markup(re.sub(r' xmlns(:xlink)?="[^"]*"', "", opening).removesuffix(">"))
    drawing = Markup(re.sub("<[^>]*>", _with_variables, re.sub(r'<g id="[^"]*"', "<g", rest)))
    return _figure(title, Markup('{} role="img" aria-label="{}">{}').format(size, title, drawing))


def _with_variables(tag: re.Match[str]) -> str:
    return re.sub(f"(?<=: )({'|'.join(_VARIABLES)})", lambda colour: f"var(--{_VARIABLES[colour[0]]})", tag[0])


def _figure(title: str, content: Markup) -> Markup:
    return Markup("<figure><figcaption>{}</figcaption>{}</figure>").format(title, content)


def _short(label: str, width: int) -> str:
    label = " ".join(label.encode(errors="replace").decode().split())
    return label if len(label) <= width else label[: width - 1] + "…"
