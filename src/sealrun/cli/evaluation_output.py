"""What `eval` prints."""

import json
from collections.abc import Iterator
from typing import Any

from sealrun.errors import counted
from sealrun.storage import Json

_WORST_SHOWN = 3
_WIDTH = 100
_RULES = {"reward": "by reward, against {reference}", "likelihood": "by likelihood for each token"}


def describe_evaluation(result: Json, rows: list[Json]) -> Iterator[str]:
    dropped = f", of which {result['dropped']:,} dropped as overlong" if result["dropped"] else ""
    is_text = "bits_per_byte" in result
    kind = f", as plain text: {counted(result['bytes'], 'byte')}" if is_text else ""
    yield f"{counted(result['rows'], 'row')} of {result['data']}{dropped}{kind}. Intervals are 95%."
    for measured in filter(None, [result, result.get("against")]):
        yield from ("", measured["model"])
        yield from _text_figures(measured) if is_text else _figures(measured, result["scorer"])
    if "against" in result:
        yield from ("", "The first minus the second, paired by row")
        width = 13 if is_text else 5
        for label, key in (("score", "difference"), ("bits per byte", "bits_per_byte_difference")):
            if gap := result.get(key):
                counts = (
                    f"better on {counted(gap['wins'], 'row')}, worse on {gap['losses']:,}, p = {gap['p_value']:.2g}"
                )
                yield f"  {label:{width}}  {_figure(gap['mean'], gap['interval'], '+')}  {counts}"
        if result.get("ranked_by") != result["against"].get("ranked_by"):
            yield "         Each score is by that model's own rule."
            for rule, gap in result["differences"].items():
                yield from [f"         {_figure(gap['mean'], gap['interval'], '+')}  both by {rule}"] if gap else []
        if loss := result["loss_difference"]:
            yield f"  {'loss':{width}}  {_figure(loss['mean'], loss['interval'], '+')}"
    yield from _worst(rows, result["scorer"])
    yield from ("", f"Per-row results: {result['results_file']}")


def _figures(measured: Json, scorer: str | None) -> Iterator[str]:
    for rule, share in measured.get("rankings", {}).items():
        label, how = "score" if rule == measured["ranked_by"] else "", _RULES[rule].format(**measured)
        yield f"  {label:5}  {_figure(share['score'], share['interval'])}  ranked rightly {how}"
    if measured["score"] is not None and "rankings" not in measured:
        yield f"  score  {_figure(measured['score'], measured['interval'])}  by {scorer}"
    if best := measured.get("ceiling"):
        yield f"         {_figure(best['score'], best['interval'])}  at best: real speech through the codec"
    if measured["loss"] is not None:
        yield f"  loss   {_figure(measured['loss'], measured['loss_interval'])}  per target token"
    if scorer:
        counts = f"{measured['unparseable']:,} unparseable, {measured['cut_off']:,} cut off"
        yield f"  rows   {measured['scored']:,} scored, {counts}"
    if tools := measured.get("tools"):
        shares = f"{tools['failure_frequency']:.1%} failed; {tools['turn_limit_share']:.1%} of rows met the turn limit"
        yield f"  calls  {tools['call_frequency']:.2f} for each row, of which {shares}"


def _text_figures(measured: Json) -> Iterator[str]:
    for key in ("bits_per_byte", "loss", "perplexity"):
        yield f"  {key.replace('_', ' '):13}  {_figure(measured[key], measured[f'{key}_interval'])}"
    yield f"  {'tokens':13}  {measured['tokens']:,}, read {measured['max_length']:,} at a time"


def _worst(rows: list[Json], scorer: str | None) -> Iterator[str]:
    key = "score" if scorer else next((key for key in ("bits_per_byte", "margin") if rows and key in rows[0]), "loss")
    rows = [row for row in rows if row[key] is not None and not (key == "margin" and row["score"])]
    more_is_better = key == "margin" or (bool(scorer) and scorer != "wer")
    if scorer and (not more_is_better or all(row[key] in (0, 1) for row in rows)):
        rows = [row for row in rows if row[key] != float(more_is_better)]  # one that is right is not among the worst
    rows.sort(key=lambda row: (row[key] if more_is_better else -row[key], -(row["loss"] or 0)))
    if rows:
        yield from ("", "The worst rows")
    for row in rows[:_WORST_SHOWN]:
        yield f"  {row['place']}: {key.replace('_', ' ')} {row[key]:.4g}"
        for name in ("prompt", "text", "reference", "completion", "heard", "chosen", "rejected"):
            if (value := row.get(name)) is not None:
                value = value[-1]["content"] if name == "prompt" and isinstance(value, list) else value
                yield f"    {name:10}  {_short(value)}"


def _short(value: Any) -> str:
    """On one line. The middle goes, since a question or a final answer often stands at the end."""
    if isinstance(value, list):
        value = [item.get("function", item) if isinstance(item, dict) else item for item in value]
    text = " ".join((value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)).split())
    return text if len(text) <= _WIDTH else f"{text[: _WIDTH // 2]} … {text[-_WIDTH // 2 :]}"


def _figure(value: float, interval: list[float] | None, sign: str = "") -> str:
    bounds = f" ({interval[0]:{sign}.4f} to {interval[1]:{sign}.4f})" if interval else ""
    return f"{value:{sign}.4f}{bounds}"
