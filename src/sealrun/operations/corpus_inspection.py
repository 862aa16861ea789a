"""What a pretraining recipe would train on. It leaves the tokens in the cache for `train`."""

from sealrun.models.loading import refuse_unknown_keys
from sealrun.plans.inputs import planned_inputs, row_at
from sealrun.plans.plan import Plan
from sealrun.storage import Json
from sealrun.tokens.corpus import Corpus


def inspect_corpus(plan: Plan, examples: int) -> Json:
    """The examples are the first windows that each stage shows."""
    refuse_unknown_keys(plan.model)
    corpus = Corpus(plan, planned_inputs(plan))
    shown = []
    for number, (stage, stream) in enumerate(zip(plan.stages, corpus.stages, strict=True)):
        for place in range(min(examples, stage.presentations)):
            window = row_at(place, len(stream), plan.recipe.seed, number)
            ids = stream.windows([window])[0].ids
            first, text = (corpus.tokenizer.decode(part, clean_up_tokenization_spaces=False) for part in (ids[:1], ids))
            trained = text[len(first) :]
            shown.append(
                {
                    "place": f"{stage.name}, window {window + 1}",
                    "text": text,
                    "trained_text": trained,
                    "spans": [{"text": text[: len(first)], "trained": False}, {"text": trained, "trained": True}],
                    "tokens": len(ids),
                    "trained_tokens": stream.length,
                }
            )
    return {
        "plan_id": plan.plan_id,
        "rows": plan.rows,
        "examples": shown,
        "max_length": plan.details.tokens_per_row,
        "corpus": corpus.describe(),
        "held_out_tokens": None if corpus.held_out is None else corpus.held_out.tokens,
        "notes": plan.notes,
    }
