"""The names in a run's folder, and which files in it are somebody else's."""

import re
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from pathlib import Path

from sealrun.errors import InputError
from sealrun.plans.given import GIVEN_ROWS
from sealrun.storage import SCRATCH_NAME, timestamp

PLAN = "plan.json"
RECORD = "run.json"
RESULT = "result.json"
SEAL = "seal.json"
EVENTS = "events.jsonl"
METRICS = "metrics.jsonl"
ROLLOUTS = "rollouts.jsonl"
TIMINGS = "timings.json"
CHECKPOINTS = "checkpoints"
SEALS = "seals"
PRUNED = f"{SEALS}/pruned.json"
MODEL = "model"
APPENDED = "appended/"
"""The run's copies of the files that a script appends to. They are logs, but may hold any bytes."""
APPENDED_HERE = f"{APPENDED}output_dir/"
"""Those of the files in the Trainer's output_dir, by their paths there."""
QUARANTINE = "quarantine"
SLURM = "slurm"
LOCK = ".lock"
FAILURES = ".failures"
WRITERS = ".writers"
DRAFT = ".draft"
"""What a start has computed ahead of its first update, for the next start if this one is stopped."""
BELOW_TRAINER = "_sealed"
"""SealCallback's run, in a Trainer's output_dir. The Trainer pushes no name to the Hub that begins like this."""

NOT_CONTENT = {LOCK, FAILURES, WRITERS, DRAFT, QUARANTINE, SLURM, GIVEN_ROWS, "lost+found"}
"""A folder that holds only these is empty, as far as starting a run goes."""
UNSEALED = NOT_CONTENT | {"trackers", "report", "report.html", "evaluations", TIMINGS}
"""What Sealrun's own commands put beside a run. No seal covers it, and it is not extra."""
OWN = {PLAN, RECORD, RESULT, SEAL, EVENTS, METRICS, CHECKPOINTS, SEALS, MODEL}
"""What every run writes. Its seals name its other logs."""

_VISITORS = (".DS_Store", "._*", "Thumbs.db", "desktop.ini", ".directory", ".ipynb_checkpoints", "__pycache__", ".nfs*")
_LOADED = (
    *("*.safetensors", "*.bin", "*.pt", "*.pth", "*.pkl", "*.ckpt", "*.distcp", "*.gguf", "*.h5", "*.msgpack"),
    *("*.onnx", "*.py", "*.jinja", "*.model", "*.model.*", "*.spm", "*.tiktoken", "*.codes", "merges.txt", "vocab*"),
    *("*config*.json", "*token*.json", "*state*.json", "*.index.json", "*template*.json", "latest", SEAL),
)
"""The files that a loader of checkpoints, models or tokenizers may pick up."""


def step_name(step: int) -> str:
    return f"step-{step:08d}"


def step_of(name: str) -> int | None:
    match = re.fullmatch(r"step-([0-9]{8,})(\.json)?", name)
    return int(match[1]) if match else None


def checkpoint_path(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / step_name(step)


def seal_copy_path(run: Path, step: int) -> Path:
    return run / SEALS / f"{step_name(step)}.json"


def steps_in(folder: Path) -> list[int]:
    """The steps that `checkpoints/` or `seals/` holds, in order. A folder in which only a note is left is none."""
    named = ((step, path) for path in folder.glob("step-*") if (step := step_of(path.name)) is not None)
    if folder.name == SEALS:
        return sorted({step for step, _ in named})
    return sorted({step for step, path in named if (path / SEAL).exists() or own_files(folder.parent, path)})


def is_unfinished(name: str) -> bool:
    """Whether a name is that of something which Sealrun is writing or removing, or was when its process died."""
    return bool(SCRATCH_NAME.fullmatch(name) or re.fullmatch(r"\.trainer\.partial|\.step-[0-9]+\.pruned", name))


def is_visitor(name: str) -> bool:
    """Whether a path is one of those that file browsers and Python leave in any folder that they visit."""
    return any(fnmatchcase(part, pattern) for part in name.split("/") for pattern in _VISITORS)


def is_content(name: str) -> bool:
    """Whether a path keeps a folder from being free for a new run or sweep."""
    top = name.partition("/")[0]
    return not (top in NOT_CONTENT or is_visitor(name) or any(map(is_unfinished, name.split("/"))))


def is_stray(name: str) -> bool:
    """Whether a file that no seal names can change nothing that is loaded. `name` is its path in the run."""
    top, *inner = name.split("/")
    if not inner:
        return top not in OWN
    if top == SEALS:
        return step_of(inner[0]) is None and name != PRUNED
    if top == CHECKPOINTS and step_of(inner[0]) is None:
        return True
    if inner[0] == "additional_chat_templates":  # transformers reads the hidden ones too
        return not name.endswith(".jinja")
    if is_visitor(name) or any(part.startswith(".") for part in inner):
        return True
    loaded = (*_LOADED, "*.json") if top == MODEL else _LOADED  # a model is pinned by all its JSON files
    return not any(fnmatchcase(inner[-1], pattern) for pattern in loaded)


def files_in(path: Path) -> list[Path]:
    """Every file and link under a folder, or else the file or link itself."""
    if path.is_dir() and not path.is_symlink():
        return [inner for inner in path.rglob("*") if inner.is_symlink() or not inner.is_dir()]
    return [path] if path.is_symlink() or path.exists() else []


def own_files(run: Path, path: Path, sealed: Collection[str] = ()) -> list[Path]:
    """Those at `path` that are `sealed`, by their paths in the run, or that could pass for Sealrun's."""
    names = {file: file.relative_to(run).as_posix() for file in files_in(path)}
    return [file for file, name in names.items() if file == path or name in sealed or not is_stray(name)]


def withdraw(path: Path, files: Collection[Path], target: Path) -> None:
    """Moves those `files` of `path` to `target`. Any others stay where they are."""
    if set(files) >= set(files_in(path)):
        path.rename(target)
        return
    for file in files:
        (place := target / file.relative_to(path)).parent.mkdir(parents=True, exist_ok=True)
        file.rename(place)


def is_run(folder: Path) -> bool:
    return (folder / PLAN).is_file() or (folder / RECORD).is_file() or any(folder.glob(f"{SEALS}/step-*.json"))


def require_run(folder: Path) -> None:
    if is_run(folder / BELOW_TRAINER):
        raise InputError(f"{folder} is a Trainer's output_dir. Give the run in it: {folder / BELOW_TRAINER}")
    if not is_run(folder):
        raise InputError(f"{folder} is not a run: it has no {PLAN}. Give the output_dir of a recipe that was trained.")


def enclosing_run(path: Path) -> Path | None:
    """The run that `path` is, or would lie in."""
    for folder in [path.resolve(), *path.resolve().parents]:
        if all((folder / name).is_file() for name in (PLAN, RESULT)) or any(folder.glob(f"{SEALS}/step-*.json")):
            return folder
    return None


class Quarantine:
    """Where one start puts what it cannot use. The folder is made when the first thing arrives."""

    def __init__(self, run: Path, require_held: Callable[[], None] = lambda: None) -> None:
        self._run, self._require_held = run, require_held
        self.folder = run / QUARANTINE / re.sub(r"[-:]|\+.*", "", timestamp())

    def place_for(self, name: str) -> Path:
        target = self.folder / name
        while target.exists():
            target = target.with_name(f"{target.name}+")
        self._require_held()
        target.parent.mkdir(parents=True, exist_ok=True)
        self._require_held()  # from here on, a folder that takes the run's place has no such path
        return target

    def take(self, path: Path, sealed: Collection[str] = ()) -> None:
        """Strays stay behind. `sealed` names the files that are ours although they look like strays."""
        if files := own_files(self._run, path, sealed):
            withdraw(path, files, self.place_for(path.relative_to(self._run).as_posix()))
