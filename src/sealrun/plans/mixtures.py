"""What a plan says of a mixture: how much of each source is shown."""

from collections.abc import Iterator, Sequence

from sealrun.data.mixture import labelled, shares_of
from sealrun.data.order import Interleaving
from sealrun.data.settings import MixedSource, mixed_sources
from sealrun.errors import counted
from sealrun.plans.plan import SourcePlan
from sealrun.plans.recipe import Recipe

_MANY_EPOCHS = 4
_FEW_EPOCHS = 0.1


def planned_sources(
    pins: list[SourcePlan], sources: list[MixedSource], sizes: Sequence[int] | None, shown: int
) -> list[SourcePlan]:
    """`sizes` are the lengths of the sources' epochs, if those are known."""
    if not (shares := shares_of(sources) or sizes):
        return pins
    counts = Interleaving(shares).counts(shown)
    return [
        pin.model_copy(
            update={
                "share": float(shares[number] / sum(shares)),
                "presentations": counts[number],
                "epochs": counts[number] / sizes[number] if sizes else None,
            }
        )
        for number, pin in enumerate(pins)
    ]


def notes_on_sources(stage: str, sources: list[SourcePlan]) -> Iterator[str]:
    for source in sources:
        if source.epochs is None or not source.share:
            continue
        if source.epochs > _MANY_EPOCHS:
            yield (
                f"{stage} goes through {source.name} {source.epochs:,.1f} times, so the model may learn its "
                f"{counted(source.rows, 'row')} by heart. To repeat it less, lower its weight or train for less long."
            )
        elif source.epochs < _FEW_EPOCHS:
            yield (
                f"{stage} shows only {source.epochs:.1%} of {source.name}. To see more of it, raise its weight or "
                "train for longer."
            )


def notes_on_held_out_prompts(recipe: Recipe) -> Iterator[str]:
    """A plain evaluation.dataset is read with `data`, which may be no source's way of prompting."""
    dataset = recipe.evaluation and recipe.evaluation.dataset
    if not dataset or mixed_sources(dataset):
        return
    for stage in recipe.ladder:
        sources = mixed_sources(stage.dataset)
        for source, (name, _) in zip(sources, labelled(sources), strict=True):
            for key in ("system", "tools"):
                if getattr(source.over(recipe.data), key) != getattr(recipe.data, key):
                    yield (
                        f"The {key} key of {name} does not reach the rows of evaluation.dataset. To give them one, "
                        f"write it as a list of sources too: [{{path: FILE, {key}: ...}}]."
                    )
