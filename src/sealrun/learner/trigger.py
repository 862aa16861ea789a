"""Decides what a tick does, and why."""

import math
from dataclasses import dataclass

from sealrun.errors import InputError
from sealrun.learner.history import History
from sealrun.learner.pool import Counts
from sealrun.learner.records import Round
from sealrun.learner.settings import Settings


@dataclass(frozen=True)
class Decision:
    kind: str
    number: int
    reason: str
    retried: Round | None = None
    """The round whose rows it trains on again."""


def decide(settings: Settings, history: History, counts: Counts, now: float, has_rows: str | None = None) -> Decision:
    """`has_rows` is the kind of round that can take over a failed attempt's holdout, and so needs no reserve."""
    if history.champion is None:
        return _first(settings, counts)
    trigger, done = settings.trigger, len(history.trainings)
    origins = f" from {', '.join(trigger.origins)}" if trigger.origins else ""
    new = f"{counts.new:,} new rows{origins} (trigger.min_new_rows is {trigger.min_new_rows:,})"
    short = _short_reserve(settings, counts, history.fresh_rows("training", settings), trusted=True)
    if waiting := history.awaiting:
        why_not = f"Round {waiting.number} waits for `sealrun learner approve`."
    elif done >= trigger.max_rounds:
        why_not = f"All {trigger.max_rounds} rounds of trigger.max_rounds are used."
    elif counts.new < trigger.min_new_rows:
        why_not = f"Too little to train on: {new}."
    elif short and has_rows != "training":
        return Decision("no_op", done, f"There are {new}, but training waits: {short}")
    else:
        return Decision("training", done + 1, f"There are {new}.")

    if trigger.monitor_hours is None:
        return Decision("no_op", done, why_not)
    hours = (now - max(round.started for round in history.rounds if round.conclusion)) / 3600
    if hours < trigger.monitor_hours:
        return Decision("no_op", done, f"{why_not} The monitor is due in {trigger.monitor_hours - hours:.1f} hours.")
    short = _short_reserve(settings, counts, history.fresh_rows("monitor", settings), trusted=False)
    if short and has_rows != "monitor":
        return Decision("no_op", done, f"{why_not} The monitor is due, but waits: {short}")
    interval = f"trigger.monitor_hours is {trigger.monitor_hours:g}"
    return Decision("monitor", done, f"The champion was last scored {hours:.1f} hours ago ({interval}).")


def round_to_retry(history: History) -> Round:
    if not history.trainings:
        raise InputError("No training round has come to a verdict, so none can be retried. Run `sealrun learner tick`.")
    if waiting := history.awaiting:
        raise InputError(f"Round {waiting.number} waits for approval. Run `sealrun learner approve`, or its --decline.")
    return history.trainings[-1]


def decide_retry(
    settings: Settings, history: History, counts: Counts, changes: list[str], has_rows: str | None = None
) -> Decision:
    """A retry is a round like any other: it takes fresh rows of its own, and is tested within the same budget."""
    last, done = round_to_retry(history), len(history.trainings)
    if not changes:
        raise InputError(
            f"Nothing that decides a candidate has changed since round {last.number}, so a retry would test the same "
            "model again.\nChange the recipe, the tools, the strategies or the search first."
        )
    if done >= settings.trigger.max_rounds:
        raise InputError(f"All {done} rounds of trigger.max_rounds are used, and a retry is a round. Raise that key.")
    has_seen_them = history.champion and history.champion.first_try == last.first_try
    if has_seen_them and all(each.kind == "replay" for each in settings.strategies_of(last.first_try)):
        raise InputError(
            f"The champion has learnt round {last.number}'s rows, so replay finds no new ones.\n"
            "Run `sealrun learner rollback` first, or add another strategy."
        )
    short = _short_reserve(settings, counts, history.fresh_rows("training", settings), trusted=True)
    if short and has_rows != "training":
        raise InputError(f"A retry is judged on rows that no model has been scored on, and {short}")
    return Decision("training", done + 1, f"It retries round {last.number}, with {'; '.join(changes)}.", last)


def _first(settings: Settings, counts: Counts) -> Decision:
    holdouts = settings.holdouts
    missing = holdouts.dev + holdouts.test - counts.train - counts.waiting
    if missing > 0 and not counts.frozen:
        reason = (
            f"The baseline waits: the dev and test sets need {holdouts.dev + holdouts.test:,} rows, and there are "
            f"{counts.train + counts.waiting:,} beside the reserve. "
            f"Add about {math.ceil(missing / (1 - holdouts.reserve_share)):,} rows, "
            "or lower holdouts.dev and holdouts.test."
        )
        return Decision("no_op", 0, reason)
    return Decision("baseline", 0, "There is no champion yet.")


def _short_reserve(settings: Settings, counts: Counts, needed: int, *, trusted: bool) -> str | None:
    held = counts.trusted_reserve if trusted else counts.reserve
    if held >= needed:
        return None
    aside = " beside those of batches that are set aside" if held < counts.reserve else ""
    lower = ", or lower holdouts.fresh" if needed == settings.holdouts.fresh else ""
    return (
        f"the reserve holds {held:,} rows{aside}, and a fresh holdout takes {needed:,}. "
        f"Add about {math.ceil((needed - held) / settings.holdouts.reserve_share):,} rows{lower}."
    )
