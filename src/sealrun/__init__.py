"""Train language models in runs that you can kill, resume and prove.

The names in `__all__` are the public API. Every module below this one is private.
"""

import os
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from sealrun.errors import InputError, SealrunError

if TYPE_CHECKING:
    from sealrun.integrations.callback import SealCallback
    from sealrun.operations.api import plan, train
    from sealrun.operations.evaluation import evaluate
    from sealrun.operations.export import export
    from sealrun.operations.generation import generate
    from sealrun.operations.pruning import prune
    from sealrun.operations.verification import verify

__all__ = [
    "InputError",
    "SealCallback",
    "SealrunError",
    "evaluate",
    "export",
    "generate",
    "plan",
    "prune",
    "train",
    "verify",
]

_HOMES = {
    "SealCallback": "integrations.callback",
    "plan": "operations.api",
    "train": "operations.api",
    "verify": "operations.verification",
    "evaluate": "operations.evaluation",
    "generate": "operations.generation",
    "prune": "operations.pruning",
    "export": "operations.export",
}

# OpenMP reads this when torch is imported. By default an idle thread spins for milliseconds, and beside another busy
# process it then takes the core that the thread which it waits for needs.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")


def __getattr__(name: str) -> Any:
    """Each is imported when first used, so that the command line starts quickly."""
    if name == "__version__":
        return resolve_name("importlib.metadata:version")("sealrun")
    if name not in _HOMES:
        raise AttributeError(f"module 'sealrun' has no attribute {name!r}")
    return resolve_name(f"sealrun.{_HOMES[name]}:{name}")
