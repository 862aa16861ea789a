"""Opens the rows of a recipe or a plan, and says which of them each update shows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

from sealrun.data.dataset import Dataset, require_mapped
from sealrun.data.mixture import Mixture, labelled
from sealrun.data.order import sample_of, split, subset
from sealrun.data.settings import HubDataset, Source, mixed_sources
from sealrun.errors import InputError
from sealrun.plans.methods.base import Method
from sealrun.plans.methods.table import spec_of
from sealrun.plans.plan import Plan, RowsPin
from sealrun.plans.recipe import Recipe
from sealrun.scoring.scorers import Scorer, code_hash, load_scorer
from sealrun.storage import hash_file
from sealrun.usercode import UserFunction


@dataclass(frozen=True)
class Inputs:
    stages: list[Dataset[Any]]
    evaluation: Dataset[Any] | None
    read_anew: list[str] = field(default_factory=list)
    """A message for each dataset whose files are the plan's, and whose rows this release reads otherwise."""
    sample: list[int] | None = None
    """The numbers of the held-out rows that are measured along the way, if those are not all."""

    @property
    def all(self) -> list[Dataset[Any]]:
        return self.stages if self.evaluation is None else [*self.stages, self.evaluation]


def open_inputs(recipe: Recipe, earlier: Plan | None) -> Inputs:
    """A Hub dataset that `earlier` holds keeps its commit and its files, and its way to split holds."""
    method, pins = spec_of(recipe, earlier), _hub_pins(earlier)
    commits = {(source.hub, source.revision): pin.revision for source, pin in pins}
    files_read = {(source.hub, source.revision): _names_in_commit(pin) for source, pin in pins if not source.files}

    def pinned(source: Source) -> Source:
        if isinstance(source, HubDataset) and (source.hub, source.revision) in commits:
            commit, files = commits[source.hub, source.revision], files_read.get((source.hub, source.revision))
            return source.model_copy(update={"revision": commit, "files": source.files or files})
        return source

    def opened(key: str, read: Callable[[Method, Source], Dataset[Any]]) -> Dataset[Any]:
        dataset = recipe.datasets[key]
        if not (sources := mixed_sources(dataset)):
            return read(method, pinned(cast(Source, dataset)))
        parts = []
        for number, (source, (_, label)) in enumerate(zip(sources, labelled(sources), strict=True)):
            try:
                parts.append(read(method.for_source(source, label), pinned(source.source)))
            except InputError as error:
                if "data." not in str(error):
                    raise
                raise InputError(f"{error}\nThat is in {key}.{number}, whose own keys win over data's.") from error
        return Mixture.of(key, sources, parts)

    def at_most(rows: Dataset[Any], count: int | None, seed: int) -> Dataset[Any]:
        return subset(rows, count, seed) if count else rows

    def check_columns(datasets: list[Dataset[Any]]) -> None:
        if not earlier or _mappings(earlier.recipe) != _mappings(recipe):  # a run goes on with its own rows
            require_mapped(datasets)

    def for_training(spec: Method, source: Source) -> Dataset[Any]:
        if manifest := (rows := spec.open(source)).manifest:
            lacking = [check for check in spec.row_checks if check not in manifest.summary.checks]
            manifest.refuse([f"its rows were not checked for {check}" for check in lacking])
        return rows

    stages = [
        at_most(opened(key, for_training), stage.max_rows, recipe.seed)
        for key, stage in zip(recipe.datasets, recipe.ladder, strict=False)
    ]
    if (settings := recipe.evaluation) is None:
        check_columns(stages)
        return Inputs(stages, None)
    if settings.dataset is not None:
        held_out = opened("evaluation.dataset", type(method).open_evaluation)
    else:
        assert settings.split is not None
        # Not the recipe's seed: the seeds of a sweep must be measured on the same rows.
        stages[0], held_out = split(stages[0], settings.split, 0, earlier.split_by if earlier else "question")
        held_out = held_out.without_weights() if isinstance(held_out, Mixture) else held_out
    held_out = at_most(held_out, settings.max_rows, 0)
    check_columns([*stages, held_out])
    method.check_evaluation(held_out)
    count = settings.sample_rows or len(held_out)
    sample = sample_of(held_out, count, 0) if count < len(held_out) else None
    return Inputs(stages, held_out, sample=sample)


def planned_inputs(plan: Plan) -> Inputs:
    """The rows that the plan hashed, or an error."""
    inputs = open_inputs(plan.recipe, plan)
    anew = read_anew(plan, inputs)
    for pin, rows in zip(plan.data_pins, inputs.all, strict=True):
        if rows.sha256 != pin.sha256 and rows not in anew:
            changed = {path for path, _ in set(rows.files.items()) ^ set(pin.files.items())} or set(pin.files)
            raise InputError(
                f"{', '.join(sorted(changed))} changed after planning ({pin.rows:,} rows then, {len(rows):,} now).\n"
                "Put the earlier data back, or plan again with a new output_dir."
            )
    message = "{}: this release reads some rows otherwise than the one that planned the run. Their order stays."
    return replace(inputs, read_anew=[message.format(", ".join(rows.files)) for rows in anew])


def read_anew(plan: Plan, inputs: Inputs) -> list[Dataset[Any]]:
    """Of inputs opened with the plan's settings, those whose hash differs although their files' bytes do not."""
    found = []
    for pin, rows in zip(plan.data_pins, inputs.all, strict=True):
        if rows.sha256 == pin.sha256 or _file_hashes(rows.parts) != _file_hashes(pin.parts):
            continue
        if not rows.is_all_in_its_files:
            continue
        # A split goes by the rows' text, so a row that was trained on might now be held out.
        same_counts = [len(part) for part in rows.parts] == [part.rows for part in pin.parts]
        if not same_counts or (plan.recipe.evaluation and plan.recipe.evaluation.split):
            raise InputError(
                f"{', '.join(rows.files)} is as it was planned, but the release that planned it read some rows "
                f"otherwise ({pin.rows:,} rows then, {len(rows):,} now), so the run's own rows cannot be picked again."
                f"\nFinish {plan.folder} with that release, or plan again with a new output_dir."
            )
        found.append(rows)
    return found


def pinned_code(name: str, *, imports: bool) -> str | None:
    function = UserFunction.parse(name)
    whole = code_hash(name)
    return hash_file(function.file) if function and not imports else whole


def planned_scorer(plan: Plan, name: str) -> Scorer:
    scorer = load_scorer(name)
    if (scorer.sha256 if plan.code_has_imports else pinned_code(name, imports=False)) != plan.code.get(name):
        raise InputError(f"{name} changed after planning. Put the code back, or plan again with a new output_dir.")
    return scorer


def locate(plan: Plan, step: int) -> tuple[int, range]:
    """The stage of update `step` (from 1), and the places in that stage's order which the update shows."""
    first = 0
    for number, stage in enumerate(plan.stages):
        if step <= first + stage.updates:
            start, stop = (
                (n - first) * plan.rows_per_update - plan.details.unfilled(number, n) for n in (step - 1, step)
            )
            return number, range(stage.presentations)[start:stop]
        first += stage.updates
    raise IndexError(step)


def _mappings(recipe: Recipe) -> list[dict[str, str]]:
    return [recipe.data.columns, *(source.over(recipe.data).columns for source in recipe.mixed_sources.values())]


def _file_hashes(sources: Sequence[Dataset[Any] | RowsPin]) -> list[list[str]]:
    return [list(source.files.values()) for source in sources]


def _names_in_commit(pin: RowsPin) -> list[str]:
    return [name for path in pin.files if (name := path.partition(f"/snapshots/{pin.revision}/")[2])]


def _hub_pins(plan: Plan | None) -> list[tuple[HubDataset, RowsPin]]:
    pairs: list[tuple[object, RowsPin]] = []
    for dataset, pin in zip(plan.recipe.datasets.values(), plan.data_pins, strict=False) if plan else ():
        sources = [source.source for source in mixed_sources(dataset)]
        pairs += [(dataset, pin), *zip(sources, pin.sources, strict=True)]
    return [(source, pin) for source, pin in pairs if isinstance(source, HubDataset)]
