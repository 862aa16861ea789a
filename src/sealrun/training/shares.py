"""How many shares a run cuts its updates into, and how many threads compute each. The bits depend on both."""

import torch

from sealrun.errors import counted
from sealrun.plans.recipe import Recipe
from sealrun.plans.shares import exemption, most_workers
from sealrun.runs.interfaces import Choices, Notify
from sealrun.storage import Json
from sealrun.training.workers import Workers


def settle_shares(recipe: Recipe, workers: Workers, earlier: Choices | None, notify: Notify) -> Json:
    """Sets the workers up as the last start was, unless that cannot be. Returns its part of the run's choices."""
    asked, earlier = recipe.runtime.shares, earlier or Choices()
    usual = max(workers.size, most_workers(recipe))
    wanted = (earlier.shares if asked in (None, earlier.shares_asked) else None) or asked or usual
    exempt = exemption(recipe)
    workers.shares = workers.size if exempt else max(wanted, workers.size)
    if exempt and (workers.size > 1 or asked):
        message = f"With {exempt}, runtime.shares has no effect: the same bits need the same count of workers."
        notify("shares_exempt", message)
    elif workers.size > wanted:
        notify(
            "shares_cut_afresh",
            f"{workers.size:,} workers are too many for {counted(wanted, 'share')}, so from here on an update is cut "
            f"into {workers.size:,}, which rounds otherwise. To leave room for more workers, begin a run with "
            "runtime.shares at the most that it may get.",
            before=wanted,
            after=workers.size,
        )
    threads = _threads(recipe, workers, earlier, notify) if workers.device.type == "cpu" else None
    return {"shares": workers.shares, "shares_asked": asked, "threads": threads}


def _threads(recipe: Recipe, workers: Workers, earlier: Choices, notify: Notify) -> int:
    """All take the leader's count. A run that is cut afresh has other bits anyway, and takes what suits it now."""
    own = workers.gather(torch.get_num_threads())[0]
    threads = recipe.runtime.threads or (earlier.threads if earlier.shares == workers.shares else None) or own
    if threads not in (own, recipe.runtime.threads):
        notify(
            "threads_kept",
            f"Each worker keeps the run's {counted(threads, 'thread')}, where it would take {own:,}, so that the bits "
            "stay the same. To change that, set runtime.threads.",
        )
    torch.set_num_threads(threads)
    return threads
