"""Makes preference pairs from a model's own answers: the best and the worst that a scorer finds for each prompt."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from sealrun.data.dataset import open_dataset, require_mapped
from sealrun.data.order import subset
from sealrun.data.rows import Row
from sealrun.data.shapes import PROMPTS, to_record
from sealrun.errors import InputError, SealrunError
from sealrun.operations.saved_models import (
    ARGUMENTS,
    Evaluation,
    explaining_full_gpu,
    named_model,
    open_candidate,
    pin_saved,
    prompting,
    with_trained_columns,
)
from sealrun.plans.documents import Overrides, validate
from sealrun.runs.layout import enclosing_run
from sealrun.scoring.scorers import load_scorer
from sealrun.settings import CodeName, Positive
from sealrun.storage import Json, derive_seed, hash_value, staged

if TYPE_CHECKING:
    from sealrun.evaluation.sampling import Sample

_SAMPLES_AT_ONCE = 256
_WHY_NONE = {
    "cut_off": "Raise --max-new-tokens, or give --keep-cut-off.",
    "tied": "Raise --samples or --temperature, or use a scorer that gives graded scores.",
}


class _Request(Evaluation):
    scorer: CodeName
    samples: Annotated[int, Field(ge=2, le=1024)]
    temperature: Positive
    seed: int
    keep_cut_off: bool


@explaining_full_gpu()
def make_pairs(
    model: str,
    arguments: Json,
    out: Path,
    *,
    overrides: Overrides | None = None,
    allow_download: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Json:
    """`arguments` are the fields of `_Request`. The file appears whole, or not at all."""
    request, out = validate(_Request, arguments, ARGUMENTS), out.expanduser()
    _check_destination(out)
    name = named_model(model, allow_download)
    pin, scorer = pin_saved(name), load_scorer(request.scorer)
    layout = prompting([pin], overrides, request.data)
    rows = open_dataset(request.data, with_trained_columns(layout.data, request.data, [pin]), PROMPTS)
    require_mapped([rows])
    rows = rows.read_by_user() if scorer.sha256 else rows
    scorer.require_scorable(rows)
    rows = subset(rows, request.max_rows, 0) if request.max_rows else rows
    candidate = open_candidate(pin, layout, uses_tools=rows.uses_tools)
    dropped = candidate.overlong_rows(rows, loss=False, policy=layout.data.overlong)
    kept = [number for number in range(len(rows)) if number not in dropped]
    candidate.reader.require_readable(map(rows.__getitem__, kept), scorer)
    counts = Counter(dict.fromkeys(["pairs", "tied", "cut_off", "repeated"], 0) | {"dropped": len(dropped)})
    about = {"model": _public(str(name.name)), "scorer": _public(request.scorer), "seed": request.seed}

    def sampled() -> "Iterator[tuple[Row, list[Sample]]]":
        from sealrun.evaluation.sampling import sample

        size, step = request.samples, max(_SAMPLES_AT_ONCE // request.samples, 1)
        for start in range(0, len(kept), step):
            numbers = kept[start : start + step]
            asked = [row for row in map(rows.__getitem__, numbers) for _ in range(size)]
            seeds = [derive_seed(request.seed, "pairs", number, turn) for number in numbers for turn in range(size)]
            found = sample(candidate, asked, scorer, seeds, request.max_new_tokens, request.temperature)
            yield from ((asked[first], found[first : first + size]) for first in range(0, len(asked), size))
            progress(start + len(numbers), len(kept))

    seen: set[str] = set()
    with staged(out) as partial, partial.open("w", encoding="utf-8") as file:
        for row, samples in sampled():
            whole = [each for each in samples if each.finished or request.keep_cut_off]
            if not (pair := _best_and_worst(whole)):
                counts["cut_off" if len(whole) < 2 or _best_and_worst(samples) else "tied"] += 1
                continue
            record = _record(row, *pair, about)
            if (key := hash_value([record.get(part) for part in ("prompt", "chosen", "rejected", "tools")])) in seen:
                counts["repeated"] += 1
                continue
            seen.add(key)
            counts["pairs"] += 1
            file.write(json.dumps(record, ensure_ascii=False, allow_nan=False) + "\n")
        if not counts["pairs"]:
            remedy = _WHY_NONE[max(_WHY_NONE, key=counts.__getitem__)]
            raise SealrunError(
                f"No prompt got two whole answers with different scores, so no file was written.\n{remedy}"
            )
        _check_destination(out)
    notes = list(dict.fromkeys([*rows.notes, *candidate.notes]))
    return {"model": name.name, "data": request.data, "file": str(out), "rows": len(rows), **counts, "notes": notes}


def _check_destination(out: Path) -> None:
    if run := enclosing_run(out):
        raise InputError(f"{out} lies inside the run {run}, which is sealed. Give --out a file somewhere else.")
    if out.exists() or out.is_symlink():
        raise InputError(f"{out} exists, and is kept. Give --out another name.")
    if out.suffix != ".jsonl":
        raise InputError(f"The pairs are written as JSON Lines, and --out is {out}. End its name in .jsonl.")
    out.parent.mkdir(parents=True, exist_ok=True)


def _public(name: str) -> str:
    """The file may be shared, so it has no folder of this machine."""
    return Path(name).name if Path(name).is_absolute() else name


def _best_and_worst(samples: "list[Sample]") -> "tuple[Sample, Sample] | None":
    ranked = sorted(
        (each for each in samples if each.turn and each.score is not None), key=lambda each: each.score or 0
    )
    worst = next((each for each in ranked if each.score != ranked[-1].score and each.turn != ranked[-1].turn), None)
    return worst and (ranked[-1], worst)


def _record(row: Row, best: "Sample", worst: "Sample", about: Json) -> Json:
    columns = to_record(replace(row, messages=row.prompt, trained=(), as_text=False))
    prompt = [{key: value for key, value in turn.items() if key != "weight"} for turn in columns.pop("messages")]
    ours = {"prompt": prompt, "chosen": [best.turn], "rejected": [worst.turn], "label_source": "model-labelled"}
    ours["meta_pair"] = about | {"place": row.place, "chosen_score": best.score, "rejected_score": worst.score}
    return ours | {name: value for name, value in columns.items() if name not in ours}
