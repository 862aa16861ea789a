"""Takes a batch in: refuses repeats, and puts each row on the training side or in the reserve."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import cast

from sealrun.data.settings import Source
from sealrun.errors import InputError
from sealrun.learner import pool
from sealrun.learner.curation import Arrival, Curator
from sealrun.learner.outputs import Intake
from sealrun.learner.settings import Snapshot
from sealrun.learner.store import BATCHES, ROWS, Db, Store, next_number
from sealrun.storage import derive_seed, timestamp


def is_reserved(prompt: str, share: float) -> bool:
    return derive_seed("reserve", prompt) < share * 2**63


class Prompts:
    """Which side each known prompt is on. A prompt never changes sides once a model could have met it."""

    def __init__(self, db: Db) -> None:
        self.present: dict[str, int] = {}
        """The batch of each prompt whose row is in use."""
        self.held_out: dict[str, str] = {}
        self.trainable: set[str] = set()
        self.waiting = {} if pool.is_frozen(db) else pool.WAITING
        for row in pool.index(db, ROWS.c.part != "refused"):
            self.add(row.prompt, row.earlier_prompts.split(), row.part, None if row.withdrawn else row.batch)

    def add(self, prompt: str, earlier: list[str], part: str, batch: int | None) -> None:
        if batch is not None:
            self.present[prompt] = batch
        if part == "train":
            self.trainable.update([prompt, *earlier])
        else:
            self.held_out[prompt] = part

    def place(self, row: Arrival, share: float) -> tuple[str, str | None]:
        """The row's part, and the reason if it is refused."""
        assert row.prompt is not None
        if (part := self.held_out.get(row.prompt)) in pool.HOLDOUTS:
            return "refused", f"its prompt is in {'a fresh holdout' if part == 'fresh' else f'the {part} set'}"
        if row.prompt in self.present:
            return "refused", f"its prompt repeats one of batch {self.present[row.prompt]}"
        if row.split not in (None, "train"):
            if row.prompt in self.trainable:
                return "refused", f"it was made for the {row.split} split, and its prompt is on the training side"
            return self.waiting.get(str(row.split), "reserve"), None
        is_drawn = not row.split and row.prompt not in self.trainable and is_reserved(row.prompt, share)
        if part == "reserve" or is_drawn:
            return "reserve", None
        if not self.held_out.keys().isdisjoint(row.earlier_prompts):
            return "refused", "the prompt of one of its earlier turns is held out"
        return "train", None


def take_in(db: Db, arrivals: Sequence[Arrival], origin: str, source: str, share: float) -> Intake:
    prompts, batch, placed = Prompts(db), pool.last_batch(db) + 1, []
    for row in arrivals:
        part, refusal = ("refused", row.refusal) if row.refusal else prompts.place(row, share)
        if row.prompt and not refusal:
            prompts.add(row.prompt, row.earlier_prompts, part, batch)
        placed.append((row, part, refusal))
    return store_batch(db, placed, origin, source)


def store_batch(db: Db, placed: Sequence[tuple[Arrival, str, str | None]], origin: str, source: str) -> Intake:
    batch = pool.last_batch(db) + 1
    db.execute(BATCHES.insert().values(batch=batch, origin=origin, source=_storable(source), added=timestamp()))
    rows = [
        {
            "id": number,
            "batch": batch,
            "part": part,
            "prompt": row.prompt,
            "earlier_prompts": " ".join(row.earlier_prompts),
            "refusal": refusal and _storable(refusal),
            "body": json.dumps({"place": row.place, "record": row.record}),
        }
        for number, (row, part, refusal) in enumerate(placed, next_number(db, ROWS.c.id))
    ]
    if rows:
        db.execute(ROWS.insert(), rows)
    parts = Counter(part for _, part, _ in placed)
    counts = {"accepted": len(rows) - parts["refused"], "reserved": parts["reserve"], "refused": parts["refused"]}
    return Intake(batch=batch, origin=origin, model_labelled=origin == pool.MODEL_LABELLED, **counts)


def take_in_recipe(store: Store, snapshot: Snapshot) -> Intake | None:
    """The recipe's dataset is the first batch. It is read once, and the file is not needed after that."""
    with store.reading() as db:
        if pool.last_batch(db):
            return None
    source = cast(Source, snapshot.recipe.dataset)  # a snapshot has no ladder and no mixture
    arrivals = Curator(snapshot).read(source)
    name = source if isinstance(source, str) else ", ".join(source) if isinstance(source, list) else source.hub
    if arrivals:
        require_some(arrivals, name)
    with store.writing() as db:
        share = snapshot.settings.holdouts.reserve_share
        return None if pool.last_batch(db) else take_in(db, arrivals, "recipe", name, share)


def require_some(arrivals: Sequence[Arrival], source: str) -> None:
    """When every row is faulty, the fault is most likely in the file or in the recipe."""
    if all(row.refusal for row in arrivals):
        first = [f"{row.place}: {row.refusal}" for row in arrivals[:5]] or ["It is empty. Check the path."]
        raise InputError("\n  ".join([f"{source} holds no usable row, so nothing was added.", *first]))


def _storable(text: str) -> str:
    """PostgreSQL's text holds no NUL, and neither database's a lone surrogate."""
    return text.replace("\0", "\\x00").encode(errors="backslashreplace").decode()
