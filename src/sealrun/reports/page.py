"""The blocks of a self-contained HTML page.

Whatever is not `Markup` is escaped, so text from a user's file stays text. Pages hold no scripts.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from markupsafe import Markup

Block = Markup | None
"""None stands for a block that has nothing to show."""

_PAGE = Markup("""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<meta name="generator" content="Sealrun">
<link rel="icon" href="data:,">
<title>{title}</title>
<style>{style}</style>
</head>
<body><main>
<header><p class="kind">Sealrun · {kind}</p><h1>{title}</h1></header>
{body}
</main></body>
</html>
""")


def page(kind: str, title: str, *blocks: Block) -> str:
    style = Markup(Path(__file__).with_name("page.css").read_text(encoding="utf-8"))
    html = str(_PAGE.format(kind=kind, title=title, style=style, body=_join(blocks)))
    return html.encode(errors="replace").decode()  # JSON and file names can hold lone surrogates


def is_page(path: Path) -> bool:
    with path.open("rb") as file:
        return b'<meta name="generator" content="Sealrun">' in file.read(1000)


def section(title: str, *blocks: Block) -> Block:
    """A section with no blocks is left out."""
    return Markup("<section><h2>{}</h2>\n{}</section>").format(title, _join(blocks)) if any(blocks) else None


def heading(text: str) -> Markup:
    return Markup("<h3>{}</h3>").format(text)


def paragraph(text: str) -> Markup:
    return Markup("<p>{}</p>").format(text)


def notice(text: str, tone: str = "warning") -> Markup:
    """`tone` is good, warning or bad."""
    return Markup('<p class="notice {}">{}</p>').format(tone, text)


def tiles(figures: Mapping[str, object]) -> Markup:
    """The few figures that a reader wants first. Those that are None are left out."""
    return _pairs("tiles", figures)


def facts(values: Mapping[str, object]) -> Markup:
    """Names with their values. Those that are None are left out."""
    return _pairs("facts", values)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Block:
    """A table with no rows is left out."""
    body = _join(Markup("<tr>{}</tr>").format(_join(map(_cell, row))) for row in rows)
    head = _join(Markup('<th scope="col">{}</th>').format(_breakable(name)) for name in header)
    frame = Markup('<div class="scroll"><table><thead><tr>{}</tr></thead><tbody>{}</tbody></table></div>')
    return frame.format(head, body) if body else None


def folded(summary: str, *blocks: Block) -> Block:
    """Blocks that open on a click."""
    frame = Markup("<details><summary>{}</summary>\n{}</details>")
    return frame.format(summary, _join(blocks)) if any(blocks) else None


def side_by_side(*charts: Block) -> Block:
    return Markup('<div class="charts">{}</div>').format(_join(charts)) if any(charts) else None


def card(title: str, detail: str, parts: Mapping[str, str | None]) -> Markup:
    """Texts that keep their line breaks, each under its name. Those that are None are left out."""
    frame = Markup('<figure class="card"><figcaption>{}</figcaption><p>{}</p>{}</figure>')
    return frame.format(title, detail, _pairs("texts", parts))


def swatch(colour: int | None, label: str) -> Markup:
    """A label after the colour of its line in the charts. None is the grey of the lines that have no name."""
    frame = Markup('<span class="swatch" style="--line:var(--{})">{}</span>')
    return frame.format("grey" if colour is None else f"line{colour}", label)


def key(labels: Sequence[str], rest: str | None) -> Markup:
    """What the colours of the charts below stand for."""
    swatches = [*(swatch(colour, label) for colour, label in enumerate(labels)), swatch(None, rest) if rest else None]
    return Markup('<div class="key">{}</div>').format(_join(swatches))


def code(value: str | None) -> Block:
    """For hashes, paths and commands."""
    return Markup("<code>{}</code>").format(value) if value else None


def text(value: object) -> str:
    """A value as a reader sees it: counts with commas, measurements to five digits, nothing as a dash."""
    if value is None:
        return "–"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:.5g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def interval(low: float | None, high: float | None) -> str | None:
    return None if low is None or high is None else f"{low:+.3g} to {high:+.3g}"


def duration(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _breakable(name: str) -> Markup:
    """A dotted key may wrap after each dot."""
    return Markup(".<wbr>").join(name.split("."))


def _cell(value: object) -> Markup:
    """Figures and verdicts stay on one line, so that only sentences wrap."""
    shown = text(value)
    length = len(shown.striptags() if isinstance(shown, Markup) else shown)
    style = "short" if length <= 28 else "long" if length > 80 else "middling"
    return Markup('<td class="{}">{}</td>').format(style, shown)


def _pairs(style: str, values: Mapping[str, object]) -> Markup:
    pair = Markup("<div><dt>{}</dt><dd>{}</dd></div>")
    pairs = (pair.format(name, text(value)) for name, value in values.items() if value is not None)
    return Markup('<dl class="{}">{}</dl>').format(style, _join(pairs))


def _join(blocks: Iterable[Block]) -> Markup:
    return Markup("\n").join(block for block in blocks if block)
