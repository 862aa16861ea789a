"""Makes a manifest, with a process for each shard that is being read, and checks one."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory

import numpy as np

from sealrun.data.audio import read_sound
from sealrun.data.dataset import FileRows
from sealrun.data.manifest import INDEXES, SUMMARY, Manifest, is_manifest
from sealrun.data.manifest_writing import Indexed, Measure, index_shard, repeats_between, write_manifest
from sealrun.data.records import RowError
from sealrun.data.scan import NoRows
from sealrun.data.settings import MixedSource
from sealrun.data.sources import find_files, short_names
from sealrun.data.speech import recordings
from sealrun.errors import InputError, SealrunError
from sealrun.operations.planning import read_recipe
from sealrun.operations.starts import start_folder, with_model
from sealrun.plans.documents import Overrides
from sealrun.plans.methods.base import Method
from sealrun.plans.methods.table import spec_of
from sealrun.plans.pins import ModelPin, pin_model
from sealrun.plans.recipe import Recipe
from sealrun.processes import end_with_parent
from sealrun.settings import absolute
from sealrun.storage import Json, staged
from sealrun.usercode import UserFunction

_REFUSED_SHARDS = 5
"""After so many, the rest are not read."""


@dataclass(frozen=True)
class _Job:
    recipe: str
    """As JSON. With the next two, it is what a process keeps its tokenizer for."""
    model: str | None
    uses_tools: bool
    path: Path
    name: str
    folder: Path
    index: Path
    without: Sequence[int] = ()


def make_manifest(
    files: Sequence[str],
    recipe_file: Path,
    output: Path,
    overrides: Overrides | None = None,
    *,
    held_out: bool = False,
    workers: int | None = None,
    say: Callable[[str], None] = lambda message: None,
) -> Json:
    """The recipe gives the settings. Where it names `output`, the keys and the role that it has there apply."""
    folder = output.resolve()
    if folder.exists():
        raise InputError(
            f"{folder} exists, and a manifest is never overwritten. Remove it, or choose another --output."
        )
    recipe, held_out = _settings(read_recipe(recipe_file, overrides), folder, held_out)
    paths = list(map(absolute, find_files(list(files))[0]))
    method, model = spec_of(recipe), None if held_out else _pinned_model(recipe).model_dump_json()
    uses_tools = any(Manifest(Path(str(each))).summary.uses_tools for each in _sources(recipe) if is_manifest(each))
    with staged(folder) as partial, _mapping(min(workers or os.cpu_count() or 1, len(paths))) as spread:
        (partial / INDEXES).mkdir(parents=True)
        common, names = (recipe.model_dump_json(), model, uses_tools), short_names(paths)
        jobs = [
            _Job(*common, path, name, folder, partial / INDEXES / f"new-{number}")
            for number, (path, name) in enumerate(zip(paths, names, strict=True))
        ]
        found, repeated = _indexed(jobs, spread, say)
        for number, (job, _) in enumerate(found):
            job.index.rename(job.index.with_name(str(number)))
        checks = [] if held_out else method.row_checks
        measured = write_manifest(partial, [part for _, part in found], repeated, checks).measured
        built_in = {each.name for each in method.rewards if UserFunction.parse(each.name) is None}
        if not held_out and built_in - set(measured.get("scorable", ())):
            with _own_cache(partial):  # a reward means nothing on any shard, so the first is refused as a dataset is
                method.open(str(found[0][0].path))
    return _described(Manifest(folder))


def check_manifest(folder: Path, *, workers: int | None = None) -> Json:
    """Hashes every shard, every index and every recording."""
    if not is_manifest(str(folder)):
        raise InputError(f"{folder} is no manifest, since it holds no {SUMMARY}. Check the path.")
    manifest = Manifest(folder)

    def problems_of(shard: int | None) -> list[str]:
        try:
            manifest.tables.check() if shard is None else manifest.check_all_of(shard)
        except InputError as error:
            return [str(error).partition("\n")[0]]
        return [] if shard is None else list(_changed_recordings(manifest, shard))

    with ThreadPoolExecutor(workers or os.cpu_count()) as threads:
        problems = list(dict.fromkeys(chain(*threads.map(problems_of, [None, *range(len(manifest.shards))]))))
    return _described(manifest) | {"ok": not problems, "problems": problems}


def _changed_recordings(manifest: Manifest, shard: int) -> Iterator[str]:
    folder = manifest.path_of(manifest.shards[shard]).parent
    named = (pair for value, aside in manifest.with_other_files(shard) for pair in recordings(value, aside))
    for name, sha256 in dict.fromkeys(named):
        try:
            if read_sound(folder / name).sha256 != sha256:
                yield f"{folder / name} has changed since its manifest was made."
        except RowError as error:
            yield str(error)


Spread = Callable[[list[_Job]], Iterator[Indexed | InputError | None]]


def _indexed(
    jobs: list[_Job], spread: Spread, say: Callable[[str], None]
) -> tuple[list[tuple[_Job, Indexed]], list[tuple[str, int]]]:
    """Each shard is indexed as if it were alone. Those for which the others matter are then indexed again."""

    def index_all(jobs: list[_Job]) -> list[tuple[_Job, Indexed]]:
        found, refusals = [], list[str]()
        for number, (job, part) in enumerate(zip(jobs, spread(jobs), strict=True), 1):
            if isinstance(part, InputError):
                if len(refusals := [*refusals, str(part)]) == _REFUSED_SHARDS:
                    break
                continue
            say(f"{number:,} of {len(jobs):,}: {job.name}" + ("" if part else " has no rows, and is left out"))
            found += [(job, part)] if part else []
        if refusals:
            raise InputError("\n".join(dict.fromkeys(refusals)))
        return found

    if not (found := index_all(jobs)):
        raise InputError("None of the files has a row. Add rows, or name other files.")
    parts = [part for _, part in found]
    repeats, uses_tools = repeats_between(parts), any(part.scanned["uses_tools"] for part in parts)
    repeated = [
        (part.place(part.lines[own[0]]), len(own)) for part, own in zip(parts, repeats, strict=True) if len(own)
    ]
    drops, again = parts[0].settings["data.duplicates"] == "drop", []
    for (job, part), own in zip(found, repeats, strict=True):
        if (drops and len(own)) or (uses_tools and not (job.uses_tools or part.scanned["uses_tools"])):
            again.append(replace(job, uses_tools=job.uses_tools or uses_tools, without=own.tolist() if drops else ()))
            job.index.unlink()
    anew = {job.index: part for job, part in index_all(again)}
    return [(job, anew.get(job.index, part)) for job, part in found if job.index.exists()], repeated


def _index(job: _Job) -> Indexed | InputError | None:
    try:
        method, changed_ns = _method(job.recipe), job.path.stat().st_ctime_ns
        method.label = job.name.removesuffix(job.path.name)
        with _own_cache(job.index.parent):
            rows = (method.open if job.model else method.open_evaluation)(str(job.path))
            assert isinstance(rows, FileRows)
            if job.without and not len(rows := rows.select(np.setdiff1d(range(len(rows)), job.without).tolist())):
                return None
            measure = _measurer(job.recipe, job.model, job.uses_tools or rows.uses_tools) if job.model else None
            return index_shard(rows, changed_ns, job.folder, job.index, measure)
    except NoRows:
        return None
    except InputError as error:
        return error


@lru_cache(maxsize=1)
def _method(recipe: str) -> Method:
    method = spec_of(Recipe.model_validate_json(recipe))
    method.reads_a_shard = True
    return method


@lru_cache(maxsize=2)
def _measurer(recipe: str, model: str, uses_tools: bool) -> Measure | None:
    name = _method(recipe).measurer
    return resolve_name(name)(_method(recipe), ModelPin.model_validate_json(model), uses_tools) if name else None


@contextmanager
def _own_cache(folder: Path) -> Iterator[None]:
    """So that the user's cache is not left with a copy of every shard."""
    before = os.environ.get("SEALRUN_CACHE")
    with TemporaryDirectory(dir=folder) as os.environ["SEALRUN_CACHE"]:
        try:
            yield
        finally:
            os.environ.pop("SEALRUN_CACHE") if before is None else os.environ.update(SEALRUN_CACHE=before)


@contextmanager
def _mapping(workers: int) -> Iterator[Spread]:
    if workers == 1:
        try:
            yield lambda jobs: map(_index, jobs)
        finally:
            _method.cache_clear()
            _measurer.cache_clear()
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _begin_worker)
    try:
        yield lambda jobs: pool.map(_index, jobs)
    except BrokenProcessPool as error:
        raise SealrunError(
            "A worker was killed, perhaps for want of memory. Try again with fewer --workers."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _begin_worker() -> None:
    """Ctrl-C reaches every process. The workers end at once, and only the first process speaks."""
    end_with_parent()
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def _settings(recipe: Recipe, folder: Path, held_out: bool) -> tuple[Recipe, bool]:
    named = {
        key: source for key, source in (recipe.datasets | recipe.mixed_sources).items() if _path(source) == str(folder)
    }
    if (key := next(iter(named), None)) is None:
        return recipe, held_out
    if isinstance(source := named[key], MixedSource):
        recipe = recipe.model_copy(update={"data": source.over(recipe.data)})
    return recipe, held_out or key.startswith("evaluation")


def _sources(recipe: Recipe) -> list[object]:
    return list(map(_path, (recipe.datasets | recipe.mixed_sources).values()))


def _path(source: object) -> object:
    path = source.path if isinstance(source, MixedSource) else source
    return path[0] if isinstance(path, list) and len(path) == 1 else path


def _pinned_model(recipe: Recipe) -> ModelPin:
    start = start_folder(recipe, [], keep=False)
    return pin_model((with_model(recipe, start) if start else recipe).model, None)


def _described(manifest: Manifest) -> Json:
    summary = manifest.summary
    facts = summary.model_dump(include={"sha256", "shards", "rows", "hours", "settings"})
    notes = [*manifest.notes().values(), *summary.measured.get("notes", ())]
    return {"manifest": str(manifest.folder), **facts, "longest": summary.measured.get("longest"), "notes": notes}
