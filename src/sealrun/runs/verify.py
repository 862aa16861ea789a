"""Checks a run's folder against its seals."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from sealrun.errors import InputError, SealrunError
from sealrun.runs import layout
from sealrun.runs.layout import CHECKPOINTS, EVENTS, MODEL, PLAN, RECORD, RESULT, SEAL, SEALS
from sealrun.runs.lock import is_live
from sealrun.runs.logs import RunningDigest, log_names
from sealrun.runs.results import Result, read_result
from sealrun.runs.seals import (
    CheckpointSeal,
    Damaged,
    FinalSeal,
    Problem,
    RunRecord,
    Seal,
    compare_files,
    entries,
    read_checkpoint,
    read_stamped,
)
from sealrun.storage import Json, hash_file, read_json


@dataclass(frozen=True)
class Verification:
    run: str
    plan_id: str
    finished: bool
    steps: int
    seals: int
    checkpoints: list[int]
    problems: list[Problem]

    @property
    def ok(self) -> bool:
        return not self.problems

    def to_json(self) -> Json:
        return {"ok": self.ok, "status": "verified" if self.ok else "failed", **asdict(self)}


def require_finished(folder: Path) -> Result:
    """The result of a completed run whose plan, result and model match its last seal."""
    layout.require_run(folder)
    result = read_result(folder)
    status = result.status if result else "not started"
    if status != "completed" and (result or not (folder / SEAL).exists()):
        raise InputError(
            f"{folder} is not finished (status: {status}). Run `sealrun train` on its recipe to finish it."
        )
    try:
        seal = read_stamped(FinalSeal, folder, folder / SEAL)
        problems = _check_plan(folder, seal) + _check_final_files(folder, seal)
    except Damaged as damage:
        problems = damage.problems
    if problems or not result:
        raise SealrunError(
            "\n  ".join([f"{folder} no longer matches its seal:", *map(str, problems)])
            + f"\nRestore it from a copy, or remove its {RESULT} and train again: that writes the model anew."
        )
    return result


def verify_run(folder: Path) -> Verification:
    """Names every changed, missing and extra file."""
    layout.require_run(folder)
    result, live = read_result(folder), is_live(folder)
    check = _Check(folder)
    check.read_chain()
    check.checkpoints(live)
    # The last seal is written just before the result, so a kill can leave it beside an older result.
    cut_off = result and result.status in {"running", "paused", "failed"} and not result.weights_sha256
    if (result and result.status == "completed") or ((folder / SEAL).exists() and not live and not cut_off):
        check.final()
    elif check.chain and (newest := max(check.chain)) not in check.present:
        check.problems.append(Problem(f"{CHECKPOINTS}/{layout.step_name(newest)}", "missing"))
    check.links_and_logs()
    check.top_level()
    return Verification(
        run=str(folder),
        plan_id=check.plan_id,
        finished=check.last is not None,
        steps=max(check.chain, default=0),
        seals=len(check.seals),
        checkpoints=check.present,
        problems=list(dict.fromkeys(check.problems)),
    )


def _check_plan(run: Path, seal: Seal) -> list[Problem]:
    if not (run / PLAN).is_file():
        return [Problem(PLAN, "missing")]
    return [] if hash_file(run / PLAN) == seal.plan_sha256 else [Problem(PLAN, "changed")]


def _check_final_files(run: Path, seal: FinalSeal) -> list[Problem]:
    if (run / MODEL).is_symlink():
        return [Problem(MODEL, "changed", "it is a link")]
    found = [name for name in (RESULT, RECORD) if (run / name).is_file()]
    return compare_files(run, seal.files, found + [f"{MODEL}/{name}" for name in entries(run / MODEL)])


class _Check:
    def __init__(self, run: Path) -> None:
        self.run = run
        self.problems: list[Problem] = []
        self.chain: dict[int, CheckpointSeal] = {}
        self.unreadable: set[int] = set()
        self.last: FinalSeal | None = None
        self.present = layout.steps_in(run / CHECKPOINTS)
        self.plan_id = ""
        try:
            self.plan_id = read_stamped(RunRecord, run, run / RECORD).plan_id
        except Damaged as damage:
            self.problems += damage.problems
            with suppress(InputError):
                self.plan_id = str(read_json(run / PLAN).get("plan_id"))

    @property
    def seals(self) -> list[Seal]:
        return [*(self.chain[step] for step in sorted(self.chain)), *([self.last] if self.last else [])]

    def read_chain(self) -> None:
        for step in layout.steps_in(self.run / SEALS):
            path = layout.seal_copy_path(self.run, step)
            try:
                seal = read_stamped(CheckpointSeal, self.run, path)
                if (seal.plan_id, seal.step) != (self.plan_id, step):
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
                seal = read_checkpoint(self.run, path, self.plan_id, step)
            except (Damaged, FileNotFoundError) as damage:
                if live and not path.exists():  # pruned while we read it
                    self.present.remove(step)
                else:
                    self.problems += getattr(damage, "problems", [Problem(f"{CHECKPOINTS}/{path.name}", "missing")])
                continue
            # A seal is copied just after its checkpoint lands, so the newest may have no copy yet.
            if step not in self.chain.keys() | self.unreadable and (finished or step != self.present[-1]):
                self.problems.append(Problem(copy, "missing"))
            if self.chain.setdefault(step, seal) != seal:
                self.problems.append(Problem(f"{CHECKPOINTS}/{path.name}/{SEAL}", "changed", f"it is not {copy}"))

    def final(self) -> None:
        try:
            self.last = read_stamped(FinalSeal, self.run, self.run / SEAL)
        except Damaged as damage:
            self.problems += damage.problems
            return
        self.problems += _check_final_files(self.run, self.last)
        gone = [step for step in self.last.checkpoints if step not in self.present]
        self.problems += [Problem(f"{CHECKPOINTS}/{layout.step_name(step)}", "missing") for step in gone]

    def links_and_logs(self) -> None:
        previous: Seal | None = None
        running: dict[str, RunningDigest] = {}
        broken: set[str] = set()
        for seal in self.seals:
            explained = any((previous.step if previous else 0) < step <= seal.step for step in self.unreadable)
            if seal.previous != (previous and previous.sha256) and not explained:
                self.problems.append(Problem(f"{SEALS}/", "missing", f"the seal that step {seal.step} follows"))
            previous = seal
            for name, digest in seal.logs.items():
                path = self.run / name
                if name in broken:
                    continue
                if (
                    path.is_symlink()
                    or running.setdefault(name, RunningDigest()).read(path, digest.size).digest != digest
                ):
                    broken.add(name)
                    changed = Problem(name, "changed", f"in the lines up to step {seal.step}")
                    self.problems.append(changed if path.exists() else Problem(name, "missing"))
        for seal in {seal.plan_sha256: seal for seal in self.seals}.values():
            self.problems += _check_plan(self.run, seal)
        for name, digest in self.last.logs.items() if self.last else ():
            if name not in broken | {EVENTS} and (self.run / name).stat().st_size > digest.size:
                self.problems.append(Problem(name, "changed", "lines were added after the last seal"))

    def top_level(self) -> None:
        known = {PLAN, RECORD, RESULT, SEAL, EVENTS, CHECKPOINTS, SEALS, MODEL, *layout.UNSEALED}
        known |= set(self.last.logs if self.last else log_names(self.run))
        names = [path.name for path in self.run.iterdir() if path.name not in known]
        for folder, suffix in ((CHECKPOINTS, ""), (SEALS, ".json")):
            ours = {layout.step_name(step) + suffix for step in layout.steps_in(self.run / folder)}
            names += [f"{folder}/{path.name}" for path in (self.run / folder).glob("*") if path.name not in ours]
        self.problems += [Problem(name, "extra") for name in sorted(names) if not layout.is_unfinished(Path(name).name)]
        self.problems += [Problem(name, "missing") for name in (PLAN, RESULT) if not (self.run / name).exists()]
