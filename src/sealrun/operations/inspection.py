"""What a recipe would train on, in tokens, and the memory that it would take. No weights are loaded."""

import math
from dataclasses import replace
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

from sealrun.compute.tree import Tree
from sealrun.data.dataset import Dataset
from sealrun.data.order import Order
from sealrun.data.rows import Row
from sealrun.errors import InputError
from sealrun.models.fit import Fit, length_limits
from sealrun.operations import planning
from sealrun.operations.agents import as_trained
from sealrun.plans.documents import Overrides
from sealrun.plans.inputs import locate, planned_inputs
from sealrun.plans.methods.table import spec_of
from sealrun.plans.plan import Plan
from sealrun.storage import Json
from sealrun.tokens.cache import TokenizedRows, tokenized
from sealrun.tokens.corpus import Corpus
from sealrun.tokens.overlong import AtLeast, Limit
from sealrun.tokens.rendering import plan_renderer
from sealrun.tokens.sequences import Sequence, by_answer
from sealrun.training.footprint import Demand, inspect_memory

_SAMPLED_UPDATES = 20
_BINS = 10
_LISTED_ROWS = 20
_VERDICTS: dict[bool | None, Json] = {None: {}, True: {"answer": "chosen"}, False: {"answer": "rejected"}}


def inspect(path: str | Path, overrides: Overrides | None = None, *, examples: int = 3) -> Json:
    plan = planning.plan(Path(path), overrides)
    if (inspector := spec_of(plan.recipe).inspector) is None:
        raise InputError(f"inspect has nothing to show for method {plan.recipe.method}. Use `sealrun plan`.")
    report: Json = resolve_name(inspector)(plan, examples)
    return report


def inspect_conversations(plan: Plan, examples: int) -> Json:
    inputs = as_trained(plan, planned_inputs(plan))
    renderer = plan_renderer(plan, inputs)
    max_length, context = length_limits(plan)
    reserve = spec_of(plan.recipe).completion_room
    limit = Limit(plan.recipe.data.overlong, max_length, context, reserve)
    stages = [tokenized(rows, renderer, limit, enforce=False) for rows in inputs.stages]
    fit = Fit(plan, renderer.tokenizer, renderer.stop_ids, [tokens.usage for tokens in stages])
    shown = (
        _example(renderer.tokenizer, rows[number].place, sequence) | _VERDICTS[side.good]
        for rows, tokens in zip(inputs.stages, stages, strict=True)
        for span in rows.spans
        for number in span[:examples]
        for side, answer in zip(rows[number].answers, _answers(rows[number], tokens[number]), strict=False)
        for sequence in answer
    )
    return {
        "plan_id": plan.plan_id,
        "rows": plan.rows,
        "examples": list(shown),
        "lengths": _lengths(np.concatenate([tokens.uncut for tokens in stages])),
        "max_length": max_length,
        "reserved_for_completion": reserve,
        "overlong": _overlong(inputs.stages, stages, limit),
        "sharing": _sharing(plan, inputs.stages, stages, limit.room),
        "stop_tokens": renderer.tokenizer.convert_ids_to_tokens(renderer.stop_ids),
        "memory": inspect_memory(plan, Demand.of_rows(plan, stages, max_length, reserve)),
        "notes": [*plan.notes, *renderer.notes, *fit.notes],
    }


def inspect_corpus(plan: Plan, examples: int) -> Json:
    """The examples are the first windows that each source shows. It leaves the tokens in the cache for `train`."""
    length_limits(plan)
    corpus = Corpus(plan, planned_inputs(plan))
    fit = Fit(plan, corpus.tokenizer, corpus.stop_ids, corpus.usages)
    shown = []
    for stage, stream, order in zip(plan.stages, corpus.stages, corpus.orders, strict=True):
        for number, name in enumerate(stage.source_names):
            for window in order.first_of(number, examples, stage.presentations):
                place = f"{name}, window {stream.locate(window)[1] + 1}"
                shown.append(_example(corpus.tokenizer, place, stream.windows([window])[0]))
    return {
        "plan_id": plan.plan_id,
        "rows": plan.rows,
        "examples": shown,
        "max_length": plan.details.tokens_per_row,
        "corpus": corpus.describe(),
        "held_out_tokens": None if corpus.held_out is None else corpus.held_out.tokens,
        "memory": inspect_memory(plan, Demand.of_windows(plan, corpus.stages[0].length)),
        "notes": [*plan.notes, *fit.notes],
    }


def _answers(row: Row, sequences: list[Sequence]) -> list[list[Sequence]]:
    return by_answer(sequences) if row.rejected else [sequences]


def _example(tokenizer: Any, place: str, sequence: Sequence) -> Json:
    """A span is measured behind the one before it, since a token's text can depend on what precedes it."""
    decode = partial(tokenizer.decode, skip_special_tokens=False, clean_up_tokenization_spaces=False)
    ids, trained = sequence.ids, set(sequence.trained)
    text, start = decode(ids), 0
    spans: list[Json] = []
    before: list[int] = []
    for is_trained, places in groupby(range(len(ids)), trained.__contains__):
        span = [ids[place] for place in places]
        end = start + len(decode(before + span)) - len(decode(before))
        spans.append({"text": text[start:end], "trained": is_trained})
        start, before = end, span
    return {
        "place": place,
        "text": text,
        "trained_text": "".join(span["text"] for span in spans if span["trained"]),
        "spans": spans,
        "tokens": len(ids),
        "trained_tokens": len(trained),
    }


def _lengths(lengths: np.ndarray) -> Json:
    low, high = int(lengths.min()), int(lengths.max())
    width = (high - low) // _BINS + 1
    counts = np.bincount((lengths - low) // width).tolist()
    return {
        "min": low,
        "median": float(np.median(lengths)),
        "max": high,
        "histogram": [
            {"from": low + place * width, "to": low + (place + 1) * width - 1, "rows": count}
            for place, count in enumerate(counts)
        ],
    }


def _overlong(datasets: list[Dataset[Row]], stages: list[TokenizedRows], limit: Limit) -> Json:
    """`train` judges each stage by itself, and the remedy is for the longest row that it would refuse."""
    found = [(rows, tokens.longer_than(limit.room)) for rows, tokens in zip(datasets, stages, strict=True)]
    listed = (
        {"place": rows[n].place, "tokens": int(length)} | ({"at_least": True} if isinstance(length, AtLeast) else {})
        for rows, lengths in found
        for n, length in lengths.items()
    )
    longest_first = sorted(zip(found, stages, strict=True), key=lambda pair: -int(pair[1].uncut.max()))
    remedies = (
        replace(limit, cuttable=tokens.cuttable(limit.room)).remedy_for(rows, lengths)
        for (rows, lengths), tokens in longest_first
    )
    cuts = [lost for tokens in stages for lost in tokens.cuts.values()]
    return {
        "rows": sum(len(lengths) for _, lengths in found),
        "truncated_rows": len(cuts),
        "truncated_tokens": sum(cuts),
        "first": list(islice(listed, _LISTED_ROWS)),
        "remedy": next(filter(None, remedies), None),
    }


def _sharing(plan: Plan, datasets: list[Dataset[Row]], stages: list[TokenizedRows], room: float) -> Json:
    """Over some of the planned updates, spread across the run: their tokens, and their trees' nodes."""
    steps = range(1, plan.total_updates + 1, math.ceil(plan.total_updates / _SAMPLED_UPDATES))
    copies = plan.global_batch_size // plan.rows_per_update
    orders = [
        Order(rows, plan.order_seed, number, dropped=np.flatnonzero(stages[number].lengths > room).tolist())
        for number, rows in enumerate(datasets)
    ]
    plain = shared = 0
    for step in steps:
        stage, places = locate(plan, step)
        tokens = stages[stage]
        numbers = orders[stage].update(places)
        batch = [ids for n in numbers if tokens.lengths[n] <= room for ids, _ in tokens[n]]
        plain += copies * sum(map(len, batch))
        shared += len(Tree(batch)) if batch else 0
    return {"updates": len(steps), "tokens": plain, "tree_tokens": shared, "saved": 1 - shared / plain if plain else 0}
