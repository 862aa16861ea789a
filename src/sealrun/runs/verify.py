"""Checks a run's folder against its seals."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from sealrun.errors import InputError, SealrunError
from sealrun.plans.given import GIVEN_ROWS, given_files
from sealrun.runs import layout
from sealrun.runs.chain import describe_gap, gaps, is_of, newest_seal, own_checkpoint, pruned_steps, readable
from sealrun.runs.layout import CHECKPOINTS, EVENTS, MODEL, PLAN, RECORD, RESULT, SEAL, SEALS
from sealrun.runs.lock import is_live
from sealrun.runs.logs import RunningDigest, begins_with
from sealrun.runs.originals import known_plan, owner
from sealrun.runs.results import Result, read_result
from sealrun.runs.seals import (
    CheckpointSeal,
    Damaged,
    Digest,
    FinalSeal,
    Loss,
    Problem,
    RunRecord,
    Seal,
    compare_files,
    entries,
    read_stamped,
)
from sealrun.storage import Json, hash_file


@dataclass(frozen=True)
class Verification:
    run: str
    plan_id: str
    finished: bool
    steps: int
    seals: int
    checkpoints: list[int]
    problems: list[Problem]
    losses: list[Loss]
    """What a start could not repair, and recorded."""
    strays: list[str]
    """Other people's files, which no seal covers and nothing loads."""
    pruned: list[int]
    """The checkpoints that `sealrun prune` has removed."""

    @property
    def ok(self) -> bool:
        return not self.problems

    def to_json(self) -> Json:
        losses = [loss.model_dump(exclude={"now"}) for loss in self.losses]
        return {"ok": self.ok, "status": "verified" if self.ok else "failed", **asdict(self), "losses": losses}


def require_model(folder: Path) -> FinalSeal:
    """The last seal of a finished run whose model matches it. Its other records may be damaged."""
    layout.require_run(folder)
    result = read_result(folder)
    if not (folder / SEAL).exists() and not (result and result.status == "completed"):
        raise InputError(
            f"{folder} is not finished (status: {result.status if result else 'unknown'}). "
            "Run `sealrun train` on its recipe to finish it.\n"
            f"To use a checkpoint as the model, give {folder}@last, {folder}@best or {folder}@STEP."
        )
    try:
        seal = read_stamped(FinalSeal, folder, folder / SEAL)
        if problems := model_problems(folder, seal):
            raise Damaged(problems)
    except Damaged as damage:
        raise _mismatch(folder, damage) from None
    return seal


def require_finished(folder: Path) -> Result:
    """The result of a finished run whose model and result match its last seal."""
    seal, result = require_model(folder), read_result(folder)
    problems = compare_files(folder, {RESULT: seal.files[RESULT]}, [RESULT] if (folder / RESULT).is_file() else [])
    if problems or not result:
        raise _mismatch(folder, Damaged(problems))
    return result


def _mismatch(folder: Path, damage: Damaged) -> SealrunError:
    lines = [f"{folder} no longer matches its seal:", *map(str, damage.problems)]
    return SealrunError("\n  ".join(lines) + "\n" + _model_remedy(folder, damage))


def _model_remedy(folder: Path, damage: Damaged) -> str:
    if damage.only_extra:
        return "Move the extra files out of that folder, since a loader could pick them up."
    newest = newest_seal(folder)
    if newest and newest.step in layout.steps_in(folder / CHECKPOINTS):
        return f"Restore it from a copy, or remove its {RESULT} and train again: that writes the model anew."
    return (
        f"Restore it from a copy. No checkpoint is left to write the model from, so otherwise remove its {RESULT} and "
        f"train with --restart. To use the weights as they are, unverified, copy {MODEL}/ elsewhere."
    )


def remedies(folder: Path, problems: list[Problem]) -> Iterator[str]:
    """What to do about the problems that `verify_run` found."""
    kept = [problem for problem in problems if problem.kind != "extra"]
    if len(kept) < len(problems):
        yield _model_remedy(folder, Damaged([]))
    if kept:
        command = "its script" if folder.resolve().name == layout.BELOW_TRAINER else "`sealrun train` on it"
        yield f"Run {command} again: that repairs its records where it can, and records what is lost."
    if model := [problem for problem in kept if problem.path.partition("/")[0] in (MODEL, SEAL)]:
        yield f"If {model[0].path} is still named after that: " + _model_remedy(folder, Damaged(model))
    if any(problem.path.startswith(f"{GIVEN_ROWS}/") for problem in kept):
        yield f"To write {GIVEN_ROWS}/ again, call sealrun.train with the same rows."
    if any(problem.path.startswith(f"{CHECKPOINTS}/") and problem.kind == "changed" for problem in kept):
        yield "If a checkpoint is still named after that, delete its folder and run that command once more."


def verify_run(folder: Path, *, quick: bool = False) -> Verification:
    """Names every changed, missing and extra file. With `quick`, weights are checked by their size alone."""
    layout.require_run(folder)
    result, live = read_result(folder), is_live(folder)
    check = _Check(folder, quick)
    check.read_chain()
    check.checkpoints(live)
    # The last seal is written just before the result, so a kill can leave it beside an older result.
    cut_off = result and result.status in {"running", "paused", "failed"} and not result.weights_sha256
    if (result and result.status == "completed") or ((folder / SEAL).exists() and not live and not cut_off):
        check.final()
    elif check.chain and not live and (newest := max(check.chain)) not in check.present:
        check.problems.append(Problem(f"{CHECKPOINTS}/{layout.step_name(newest)}", "missing"))
    check.links()
    check.logs()
    check.appended()
    check.plan()
    check.given_rows()
    if not (folder / RESULT).exists():
        check.problems.append(Problem(RESULT, "missing"))
    return Verification(
        run=str(folder),
        plan_id=check.plan_id,
        finished=check.last is not None,
        steps=max(check.chain, default=0),
        seals=len(check.seals),
        checkpoints=check.present,
        problems=list(dict.fromkeys(check.problems)),
        losses=check.record.losses if check.record else [],
        strays=check.strays(),
        pruned=sorted(check.pruned),
    )


def model_problems(run: Path, seal: FinalSeal, *, quick: bool = False) -> list[Problem]:
    if (run / MODEL).is_symlink():
        return [Problem(MODEL, "changed", "it is a link")]
    sealed = {name: digest for name, digest in seal.files.items() if name.startswith(f"{MODEL}/")}
    return compare_files(run, sealed, [f"{MODEL}/{name}" for name in entries(run / MODEL)], quick=quick)


def is_pruned(run: Path, step: int) -> bool:
    """Whether a checkpoint's folder holds only other people's files, which pruning has left there."""
    path, seal = layout.checkpoint_path(run, step), readable(CheckpointSeal, run, layout.seal_copy_path(run, step))
    return bool(seal and path.is_dir() and not any((path / name).exists() for name in (SEAL, *seal.files)))


class _Check:
    def __init__(self, run: Path, quick: bool) -> None:
        self.run, self.quick = run, quick
        self.problems: list[Problem] = []
        self.chain: dict[int, CheckpointSeal] = {}
        self.unreadable: set[int] = set()
        self.last: FinalSeal | None = None
        self.present = [step for step in layout.steps_in(run / CHECKPOINTS) if not is_pruned(run, step)]
        self.pruned = pruned_steps(run) - set(self.present)
        self.plan_id = owner(run) or ""
        self.record: RunRecord | None
        try:
            self.record = read_stamped(RunRecord, run, run / RECORD)
            if self.record.plan_id != self.plan_id:
                raise Damaged([Problem(RECORD, "changed", "it is of another plan")])
        except Damaged as damage:
            self.problems += damage.problems
            self.record = newest.run if (newest := newest_seal(run)) else None
        self.repaired = self.record.repaired() if self.record else {}

    @property
    def seals(self) -> list[Seal]:
        return [*(self.chain[step] for step in sorted(self.chain)), *([self.last] if self.last else [])]

    def read_chain(self) -> None:
        for step in layout.steps_in(self.run / SEALS):
            path = layout.seal_copy_path(self.run, step)
            try:
                seal = read_stamped(CheckpointSeal, self.run, path)
                if seal.step != step or not is_of(self.run, self.plan_id, seal):
                    raise Damaged([Problem(f"{SEALS}/{path.name}", "changed", "it is of another plan or step")])
                self.chain[step] = seal
            except Damaged as damage:
                self.problems += damage.problems
                self.unreadable.add(step)

    def checkpoints(self, live: bool) -> None:
        finished = (self.run / SEAL).exists()
        for step in list(self.present):
            path, copy = layout.checkpoint_path(self.run, step), f"{SEALS}/{layout.step_name(step)}.json"
            try:
                seal = own_checkpoint(self.run, self.plan_id, step, quick=self.quick)
            except (Damaged, FileNotFoundError) as damage:
                if live and not path.exists():  # pruned while we read it
                    self.present.remove(step)
                else:
                    self.problems += getattr(damage, "problems", [Problem(f"{CHECKPOINTS}/{path.name}", "missing")])
                continue
            # A seal is copied just after its checkpoint lands, so the newest may have no copy yet.
            if step not in self.chain.keys() | self.unreadable and (finished or step != self.present[-1]):
                self.problems.append(Problem(copy, "missing"))
            self.chain.setdefault(step, seal)

    def final(self) -> None:
        try:
            self.last = read_stamped(FinalSeal, self.run, self.run / SEAL)
        except Damaged as damage:
            self.problems += damage.problems
            return
        records = {name: digest for name, digest in self.last.files.items() if not name.startswith(f"{MODEL}/")}
        self.problems += compare_files(self.run, records, [name for name in records if (self.run / name).is_file()])
        self.problems += model_problems(self.run, self.last, quick=self.quick)
        gone = [step for step in self.last.checkpoints if step not in {*self.present, *self.pruned}]
        self.problems += [Problem(f"{CHECKPOINTS}/{layout.step_name(step)}", "missing") for step in gone]

    def links(self) -> None:
        recorded = {loss.detail for loss in self.record.losses} if self.record else set()
        for after, step in gaps(self.seals):
            if describe_gap(after, step) not in recorded and not any(after < each <= step for each in self.unreadable):
                self.problems.append(Problem(f"{SEALS}/", "missing", f"the seal that step {step} follows"))

    def _standing(self, name: str) -> tuple[list[tuple[int, Digest]], list[Seal]]:
        """A file's last repair, if it has had one, and the seals that came after that."""
        if name not in self.repaired:
            return [], self.seals
        step = self.repaired[name][0]
        return [self.repaired[name]], [seal for seal in self.seals if seal.step > step or seal is self.last]

    def logs(self) -> None:
        for name in sorted({name for seal in self.seals for name in seal.logs}):
            path, running, (repair, seals) = self.run / name, RunningDigest(), self._standing(name)
            for step, digest in repair + [(seal.step, seal.logs[name]) for seal in seals if name in seal.logs]:
                if not path.is_file() or path.is_symlink() or running.read(path, digest.size).digest != digest:
                    changed = Problem(name, "changed", f"in the lines up to step {step}")
                    self.problems.append(changed if path.exists() else Problem(name, "missing"))
                    break
            else:
                if self.last and name != EVENTS and path.stat().st_size > running.size:
                    self.problems.append(Problem(name, "changed", "lines were added after the last seal"))

    def appended(self) -> None:
        """A script's own files, of which the run has copies. One that was removed has changed nothing."""
        run, head = self.run.resolve(), self.seals[-1] if self.seals else None
        for name, digest in head.logs.items() if head and run.name == layout.BELOW_TRAINER else ():
            inner, (repair, later) = name.removeprefix(layout.APPENDED_HERE), self._standing(name)
            digest = digest if later else repair[0][1]
            if (
                inner != name
                and (run.parent / inner).exists()
                and not begins_with((run.parent / inner).resolve(), digest)
            ):
                self.problems.append(Problem(f"../{inner}", "changed", f"in its first {digest.size:,} bytes"))

    def plan(self) -> None:
        repair, seals = self._standing(PLAN)
        hashes = {digest.sha256 for _, digest in repair} | {
            seal.plan_sha256 for seal in seals if seal.plan_id == self.plan_id
        }
        if self.record and self.seals:
            hashes = hashes or {self.record.plan_hash(self.seals[-1])}
        if not (self.run / PLAN).is_file():
            self.problems.append(Problem(PLAN, "missing"))
        elif hashes - {hash_file(self.run / PLAN)}:
            self.problems.append(Problem(PLAN, "changed"))

    def given_rows(self) -> None:
        for name, sha256 in given_files(known_plan(self.run)).items():
            if not (self.run / name).is_file():
                self.problems.append(Problem(name, "missing"))
            elif not self.quick and hash_file(self.run / name) != sha256:
                self.problems.append(Problem(name, "changed"))

    def strays(self) -> list[str]:
        sealed = {name for seal in self.seals for name in seal.logs} | set(self.last.files if self.last else ())
        sealed |= {name.partition("/")[0] for name in sealed if name.startswith(layout.APPENDED)}
        for step in self.chain.keys() & self.present:
            sealed |= {f"{CHECKPOINTS}/{layout.step_name(step)}/{name}" for name in self.chain[step].files}
        names = [path.name for path in self.run.iterdir() if path.name not in layout.UNSEALED]
        names += [f"{folder}/{name}" for folder in (CHECKPOINTS, SEALS, MODEL) for name in entries(self.run / folder)]
        return sorted(
            name for name in names if name not in sealed and layout.is_stray(name) and layout.is_content(name)
        )
