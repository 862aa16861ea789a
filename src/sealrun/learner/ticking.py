"""A tick, and the long-lived worker."""

import os
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from sealrun.data.sources import find_files
from sealrun.errors import InputError, SealrunError
from sealrun.learner import pointer, pool
from sealrun.learner.history import History
from sealrun.learner.home import find_home, make_home, private_files
from sealrun.learner.intake import take_in_recipe
from sealrun.learner.privacy import check_privacy, try_as_other_role
from sealrun.learner.probation import Probation
from sealrun.learner.records import Round, Tick, append, get_snapshot, last_round, last_ticks, put_snapshot
from sealrun.learner.rounds import lay_out
from sealrun.learner.settings import Settings, Snapshot, read_settings, take_snapshot
from sealrun.learner.store import ROUNDS, TICKS, Db, Store, Unreachable, next_number, now, open_store
from sealrun.learner.trigger import Decision, decide, decide_retry, round_to_retry
from sealrun.operations.saved_models import pin_saved
from sealrun.operations.starts import with_model
from sealrun.operations.steps import keep_copy, step_model
from sealrun.plans.documents import Overrides
from sealrun.settings import split_step
from sealrun.storage import Json, hash_value, timestamp

Say = Callable[[str], None]


def tick(
    path: Path,
    overrides: Overrides | None = None,
    *,
    retry: bool = False,
    max_steps: int | None = None,
    stop: threading.Event | None = None,
    say: Say = lambda message: None,
) -> Json:
    """With `retry`, it trains on the last training round's rows again, whatever is due."""
    if retry:
        find_home(path)  # a learner that has not started gets no home from this
    snapshot, stop = _read_learner(path, overrides), stop or threading.Event()
    settings = snapshot.settings
    with open_store(make_home(settings)) as store:
        record = begin_tick(store, snapshot, path, say, retry=retry)
        assert record is not None
        result = record.model_dump(include={"tick", "kind", "round", "reason"})
        result |= {"promoted": False, "status": "completed", "outcome": None, "verdict": None}
        result |= {"steps": 0, "failures": [], "left_out": 0}
        if record.sequence is None:
            return result
        if max_steps != 0:
            from sealrun.learner.engine import Worker  # DBOS, which a no-op does not wait for

            with Worker(store, settings.lease_seconds, max_steps, stop, say).running() as worker:
                worker.stop_without_database()
                worker.work_on(record.sequence)
            result["steps"] = worker.steps_done
        pointer.set_link(store)
        with store.reading() as db:
            return result | _ending(History.read(db), record.sequence, stop.is_set())


def work(
    path: Path,
    overrides: Overrides | None = None,
    *,
    every: float | None = None,
    max_steps: int | None = None,
    stop: threading.Event,
    say: Say = lambda message: None,
) -> Json:
    """Works on whatever round is open until `stop` is set. With `every`, it also ticks once in each such interval."""
    from sealrun.learner.engine import Worker

    settings, tried_slot = _read_learner(path, overrides).settings, None
    with (
        open_store(make_home(settings)) as store,
        Worker(store, settings.lease_seconds, max_steps, stop, say).running() as worker,
    ):
        say(f"Worker {worker.lease.worker} is ready.")
        while worker.may_work:
            try:
                with store.reading() as db:
                    round, slot = last_round(db), every and now(db) // every * every
                if slot != tried_slot:
                    tried_slot = slot
                    if record := begin_tick(store, _read_learner(path, overrides), path, say, slot):
                        say(f"Tick {record.tick}: {record.kind}. {record.reason}")
                elif round and round.status == "open":
                    worker.work_on(round.sequence)
                else:
                    stop.wait(0.5)
            except (SealrunError, OSError) as error:
                # A file that is being edited, or a database that restarts, must not end a service.
                say(f"error: {error}")
                stop.wait(5 if isinstance(error, Unreachable) else 0.5)
    return {"status": "stopped", "steps": worker.steps_done}


def begin_tick(
    store: Store, snapshot: Snapshot, path: Path, say: Say, slot: float | None = None, *, retry: bool = False
) -> Tick | None:
    """Decides, opens the round and records the tick, in one transaction: two ticks at once make one round.

    A scheduled tick names the start of its interval, and is None if that interval has had its tick.
    """
    settings = snapshot.settings
    if first := take_in_recipe(store, snapshot):
        say(f"The recipe's dataset is batch 1: {first.accepted:,} rows accepted, {first.refused:,} refused.")
    attempt = try_as_other_role(store, settings.privacy)  # it may take a while, in which others must be able to write
    with store.writing() as db:
        if slot and any(record.slot and record.slot >= slot for record in last_ticks(db, 20)):
            return None
        privacy = check_privacy(db, store, path, attempt)
        hashes, history = put_snapshot(db, snapshot), History.read(db)
        round = history.rounds[-1] if history.rounds and history.rounds[-1].status == "open" else None
        if round and retry and not (round.retries and not _changes(db, snapshot, round)):
            raise InputError(f"{round.id} is still open. Finish it with `sealrun learner tick`, and retry after that.")
        if round:
            decision = Decision(round.kind, round.number, f"{round.id} is still open. {round.reason}")
        else:
            decision = _decide(db, snapshot, hashes, history, retry)
            round = None if decision.kind == "no_op" else _open_round(db, decision, settings, history, hashes)
        record = Tick(
            tick=next_number(db, TICKS.c.number),
            time=timestamp(),
            kind=decision.kind,
            round=decision.number,
            reason=decision.reason,
            sequence=round.sequence if round else None,
            snapshot=hashes,
            pointer_version=history.version,
            privacy=privacy,
            slot=slot,
        )
        append(db, TICKS, record.to_json(), number=record.tick)
        warnings = privacy.closed + privacy.warnings + _frozen_already(db, settings, history)
    for warning in warnings:
        say(f"warning: {warning}")
    pointer.set_link(store)
    return record


def _read_learner(path: Path, overrides: Overrides | None) -> Snapshot:
    """Faulty input is refused here, before a home or a round is made."""
    snapshot = _with_settled_step(take_snapshot(settings := read_settings(path, overrides)))
    if not Path(settings.home, "champion").is_symlink():  # what only the baseline reads
        pin_saved(snapshot.recipe.model)
        if settings.holdouts.sanity:
            find_files(settings.holdouts.sanity)
    return snapshot


def _with_settled_step(snapshot: Snapshot) -> Snapshot:
    """RUN@… is copied into the home when it is first met, so that every round has the same base."""
    name, home = snapshot.recipe.model.name or "", Path(snapshot.settings.home)
    if not split_step(name):
        return snapshot
    folder = home / f"base-{hash_value(os.path.relpath(name, home))[:12]}"
    if not folder.exists() and (model := step_model(name)):
        make_home(snapshot.settings)
        with private_files():
            keep_copy(model, folder)
    return replace(snapshot, recipe=with_model(snapshot.recipe, folder))


def _decide(db: Db, snapshot: Snapshot, hashes: dict[str, str], history: History, retry: bool) -> Decision:
    settings, retried = snapshot.settings, round_to_retry(history) if retry else None
    aside = retried.aside if retried else history.probation(db).aside
    counts = pool.counts(db, history.seen_batch, settings.trigger.origins, aside, history.unusable_reserve(hashes))
    failed = history.unfinished_draw(db, len(history.rounds) + 1, settings)
    # With other rows or another recipe, a fresh attempt would come to another candidate than the failed one.
    same = history.seen_batch if retry else pool.last_batch(db), hashes["recipe"]
    has_rows = failed.kind if failed and (failed.through_batch, failed.snapshot["recipe"]) == same else None
    if retried:
        return decide_retry(settings, history, counts, _changes(db, snapshot, retried), has_rows)
    decision = decide(settings, history, counts, now(db), has_rows)
    last = history.trainings[-1] if history.trainings and not history.awaiting else None
    if decision.kind == "no_op" and last and last.sequence not in history.lineage and _changes(db, snapshot, last):
        hint = f"The recipe has changed since round {last.number}: `sealrun learner retry` trains on its rows again."
        return replace(decision, reason=f"{decision.reason} {hint}")
    return decision


def _changes(db: Db, snapshot: Snapshot, since: Round) -> list[str]:
    return snapshot.changes_since(get_snapshot(db, since.snapshot))


def _open_round(db: Db, decision: Decision, settings: Settings, history: History, hashes: dict[str, str]) -> Round:
    last = history.rounds[-1] if history.rounds else None
    again = last and not last.conclusion and (last.kind, last.number) == (decision.kind, decision.number)
    probation = history.probation(db) if decision.kind == "training" else Probation()
    aside, trial, retried = probation.aside, probation.trial(decision.number), decision.retried
    if retried:
        aside, trial = retried.aside, retried.trial
    round = Round(
        sequence=len(history.rounds) + 1,
        kind=decision.kind,
        number=decision.number,
        attempt=last.attempt + 1 if last and again else 1,
        reason=decision.reason,
        started=now(db),
        snapshot=hashes,
        pointer_version=history.version,
        champion=history.champion.sequence if history.champion else None,
        through_batch=history.seen_batch if retried else pool.last_batch(db),
        aside=aside,
        trial=trial,
        retries=retried.first_try if retried else None,
        steps=lay_out(decision, settings, history, aside, trial),
    )
    append(db, ROUNDS, round.to_json(), sequence=round.sequence)
    return round


def _frozen_already(db: Db, settings: Settings, history: History) -> list[str]:
    first = next((round for round in history.rounds if round.has("freeze")), None)
    then = get_snapshot(db, first.snapshot).settings.holdouts if first else settings.holdouts
    return [
        f"holdouts.{key} has changed, but that set is frozen and stays as it is. Put the key back, or use a new home."
        for key in ("dev", "test", "sanity")
        if Path(str(getattr(then, key))).name != Path(str(getattr(settings.holdouts, key))).name
    ]


def _ending(history: History, sequence: int, stopped: bool) -> Json:
    round = history.round(sequence)
    return {
        "status": "paused" if stopped and round.status == "open" else round.status,
        "promoted": history.outcome(round) == "promoted",
        "outcome": history.outcome(round) if round.conclusion else None,
        "verdict": round.conclusion and round.conclusion.reason,
        "left_out": len(round.screened.left_out),
        "failures": [each.model_dump(include={"step", "problem", "next", "folder"}) for each in round.failures],
    }
