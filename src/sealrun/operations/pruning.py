"""Frees the disk that a run takes."""

from collections.abc import Iterable
from pathlib import Path

from sealrun.runs.pruning import Wish, prune_run
from sealrun.storage import Json


def prune(run: str | Path, *, keep: Iterable[int | str] = (), everything: bool = False, dry_run: bool = False) -> Json:
    """Removes the checkpoints that a run can do without. `keep` names more that stay: steps, "best" or "last"."""
    names = [keep] if isinstance(keep, str) else list(map(str, keep))
    return prune_run(Path(run).expanduser(), Wish(names, everything, dry_run))
