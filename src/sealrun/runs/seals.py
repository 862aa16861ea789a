"""Seals: what they hold, how they are stored, and how files are checked against them."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, ValidationError

from sealrun.errors import InputError, SealrunError
from sealrun.runs.interfaces import Choices
from sealrun.runs.layout import PLAN, SEAL, is_stray, is_visitor
from sealrun.settings import Section
from sealrun.storage import Json, hash_file, hash_value, write_text

FORMAT = 1


def _stays_inside(name: str) -> str:
    if "\0" in name or "\\" in name or {"", ".", ".."} & set(name.split("/")):
        raise ValueError(f"names a path outside its folder ({name})")
    return name


InnerPath = Annotated[str, AfterValidator(_stays_inside)]


class Digest(Section):
    size: int
    sha256: str


class Stamped(Section):
    """A stored document that carries its own hash, so that damage to it shows too.

    One that was read keeps its stored text and hash, whatever fields its class has gained since.
    """

    format: int = FORMAT
    plan_id: str
    _stored: Json | None = None

    @property
    def sha256(self) -> str:
        return hash_value(self._stored or self.model_dump())

    def text(self) -> str:
        return json.dumps((self._stored or self.model_dump()) | {"sha256": self.sha256}, indent=2) + "\n"

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """A copy is a new document, with today's fields."""
        copy = super().model_copy(update=update, deep=deep)
        copy._stored = None
        return copy

    def write(self, path: Path) -> None:
        write_text(path, self.text())


class Loss(Section):
    """Something sealed that a start found damaged, and could not put back as it was."""

    path: str
    step: int
    """That of the newest seal which it concerns."""
    detail: str
    time: str
    now: Digest | None = None
    """What the file held after the repair, which stands in for what the seals up to `step` say of it."""


class Handover(Section):
    """The seals up to `step` may be of this shorter plan."""

    plan_id: str
    step: int


class Standing(Section):
    """The best evaluation so far, and how many have followed it."""

    best: dict[str, float] = {}
    stale: int = 0


class RunRecord(Stamped):
    """run.json: what a start settles for all later ones. Each seal holds a copy."""

    started: float
    """The first start, in seconds since 1970."""
    max_wall_seconds: float | None
    environment: dict[str, str]
    """The one that was last accepted."""
    choices: Choices | None = None
    """Those of the last start that got as far as training."""
    losses: list[Loss] = []
    settings: Json = {}
    """As the job of the last start had them."""
    extends: list[Handover] = []
    plan_sha256: str | None = None
    """Of plan.json since the last extension, for the time until a seal covers it."""

    def owns(self, seal: "Seal") -> bool:
        earlier = (seal.plan_id == each.plan_id and seal.step <= each.step for each in self.extends)
        return seal.plan_id == self.plan_id or any(earlier)

    def plan_hash(self, head: "Seal") -> str:
        """What plan.json must hash to, if `head` is the newest seal."""
        step, repaired = self.repaired().get(PLAN, (0, None))
        if repaired and step >= head.step:
            return repaired.sha256
        return self.plan_sha256 if self.plan_sha256 and head.plan_id != self.plan_id else head.plan_sha256

    def repaired(self) -> dict[str, tuple[int, Digest]]:
        """By path, the step and the digest of the last repair."""
        return {loss.path: (loss.step, loss.now) for loss in self.losses if loss.now}


class Seal(Stamped):
    step: int
    previous: str | None
    plan_sha256: str
    files: dict[InnerPath, Digest]
    logs: dict[InnerPath, Digest]
    """The length and hash of each append-only log so far."""


class CheckpointSeal(Seal):
    created: str
    run: RunRecord
    execution: Json
    same_bits: bool
    tokens: int
    seconds: float
    peak_memory_bytes: int
    evaluation: dict[str, float]
    plan: str | None = None
    """The text of plan.json, in the first seal that covers it."""
    standing: Standing = Standing()

    @property
    def record(self) -> RunRecord:
        """`run`, with the text that run.json had."""
        record = self.run.model_copy()
        record._stored = self._stored and self._stored["run"]
        return record


class FinalSeal(Seal):
    """Covers result.json, run.json and model/."""

    checkpoints: list[int]
    result: str | None = None
    """The text of result.json."""
    record: str | None = None
    """The text of run.json."""


class Removal(Section):
    step: int
    seal_sha256: str
    time: str


class Pruning(Stamped):
    """The checkpoints that `sealrun prune` has removed."""

    removed: list[Removal]


@dataclass(frozen=True)
class Problem:
    path: str
    kind: Literal["changed", "missing", "extra"]
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.path}: {self.kind}" + (f" ({self.detail})" if self.detail else "")


class Damaged(SealrunError):
    def __init__(self, problems: list[Problem]) -> None:
        super().__init__("; ".join(map(str, problems)))
        self.problems = problems

    @property
    def only_extra(self) -> bool:
        """Whether all that was sealed is whole."""
        return all(problem.kind == "extra" for problem in self.problems)


S = TypeVar("S", bound=Stamped)


def parse_stamped(kind: type[S], content: bytes, name: str) -> S:
    try:
        document = json.loads(content)
        stamp = document.pop("sha256")
        if document["format"] > FORMAT and stamp == hash_value(document):
            raise InputError(f"{name} has format {document['format']}, which is newer than ours. Upgrade Sealrun.")
        stamped = kind.model_validate(document)
        stamped._stored = document
        if stamped.text().encode() == content and _in_order(document, stamped.model_dump()):
            return stamped
        detail = "it does not match its own hash"
    except ValidationError as error:
        detail = str(error.errors()[0].get("ctx", {}).get("error", "it is not as Sealrun writes it"))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        detail = "it cannot be read"
    raise Damaged([Problem(name, "changed", detail)])


def _in_order(stored: object, ours: object) -> bool:
    """Whether the keys that both have stand in one order. No hash covers that."""
    if not (isinstance(stored, dict) and isinstance(ours, dict)):
        return True
    keys = [key for key in stored if key in ours]
    return keys == [key for key in ours if key in stored] and all(_in_order(stored[key], ours[key]) for key in keys)


def read_stamped(kind: type[S], run: Path, path: Path) -> S:
    name = path.relative_to(run).as_posix()
    if path.is_symlink():
        raise Damaged([Problem(name, "changed", "it is a link")])
    if not path.is_file():
        raise Damaged([Problem(name, "missing")])
    return parse_stamped(kind, path.read_bytes(), name)


def entries(folder: Path) -> list[str]:
    """Every file and link under a folder. Links are not followed."""
    found = []
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        found += [Path(parent, name).relative_to(folder).as_posix() for name in files + links]
    return sorted(found)


def written_files(folder: Path) -> list[str]:
    """What a seal is to cover of a folder that was just written. On some disks, macOS adds a file for each of ours."""
    return [name for name in entries(folder) if not is_visitor(name)]


def digest_of(content: bytes) -> Digest:
    return Digest(size=len(content), sha256=hashlib.sha256(content).hexdigest())


def digest_files(folder: Path, names: Iterable[str]) -> dict[str, Digest]:
    def digest(name: str) -> tuple[str, Digest]:
        path = folder / name
        if path.is_symlink():
            raise SealrunError(f"{path} is a link, which a seal cannot cover. Write the file itself.")
        return name, Digest(size=path.stat().st_size, sha256=hash_file(path))

    with ThreadPoolExecutor(4) as pool:
        return dict(pool.map(digest, names))


def compare_files(
    run: Path, sealed: Mapping[str, Digest], found: Iterable[str], *, quick: bool = False
) -> list[Problem]:
    """Both `sealed` and `found` name files from the run's folder. With `quick`, the right size is enough."""
    present, problems, same_size = {name for name in found if name in sealed or not is_stray(name)}, [], []
    for name in sorted(present | sealed.keys()):
        path = run / name
        if name not in sealed:
            problems.append(Problem(name, "extra"))
        elif name not in present:
            problems.append(Problem(name, "missing"))
        elif path.is_symlink():
            problems.append(Problem(name, "changed", "it is a link"))
        elif (size := path.stat().st_size) != sealed[name].size:
            problems.append(Problem(name, "changed", f"{size:,} bytes, sealed with {sealed[name].size:,}"))
        elif not quick:
            same_size.append(name)
    digests = digest_files(run, same_size)
    return problems + [Problem(name, "changed") for name in same_size if digests[name] != sealed[name]]


def read_checkpoint(
    run: Path, checkpoint: Path, is_ours: Callable[[Seal], bool], step: int, *, quick: bool = False
) -> CheckpointSeal:
    """The seal of a checkpoint whose every file matches it. Raises Damaged otherwise."""
    name = checkpoint.relative_to(run).as_posix()
    if checkpoint.is_symlink():
        raise Damaged([Problem(name, "changed", "it is a link")])
    seal = read_stamped(CheckpointSeal, run, checkpoint / SEAL)
    if seal.step != step or not is_ours(seal):
        raise Damaged([Problem(f"{name}/{SEAL}", "changed", f"it seals step {seal.step} of plan {seal.plan_id[:12]}")])
    sealed = {f"{name}/{file}": digest for file, digest in seal.files.items()}
    found = (f"{name}/{file}" for file in entries(checkpoint) if file != SEAL)
    if problems := compare_files(run, sealed, found, quick=quick):
        raise Damaged(problems)
    return seal
