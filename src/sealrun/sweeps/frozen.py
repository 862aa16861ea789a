"""A sweep's folder: its plans and code, frozen under one manifest of hashes."""

import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import ValidationError

from sealrun.errors import InputError, SealrunError
from sealrun.hosts.places import make_room
from sealrun.plans.documents import read_stored
from sealrun.plans.environment import PACKAGE, source_hash
from sealrun.plans.plan import Plan, follow
from sealrun.runs.layout import is_visitor
from sealrun.runs.seals import InnerPath, entries
from sealrun.settings import Section
from sealrun.storage import Json, hash_file, hash_value, read_json, staged, timestamp, write_json
from sealrun.sweeps.definition import Cell, Protocol
from sealrun.usercode import UserFunction

FORMAT = 1
FROZEN = "frozen"
MANIFEST = f"{FROZEN}/manifest.json"
RUNS = "runs"
LOGS = "logs"
_IMPORTED = (".py", ".pyc", ".pth", ".so", ".jinja", ".c")
"""A file that was added to the frozen ones matters only if a run could load it."""


class Manifest(Section):
    format: int = FORMAT
    sweep_id: str
    """The hash of the other fields that differ from their defaults, so a new field changes no id."""
    created: str
    folder: str
    protocol: Protocol
    environment: dict[str, str]
    plans: dict[str, str]
    """The plan id of each run."""
    files: dict[InnerPath, str]

    @property
    def own_hash(self) -> str:
        return hash_value(self.model_dump(mode="json", exclude={"sweep_id"}, exclude_defaults=True))


@dataclass(frozen=True)
class Sweep:
    root: Path
    manifest: Manifest

    @property
    def protocol(self) -> Protocol:
        return self.manifest.protocol

    @cached_property
    def cells(self) -> list[Cell]:
        return self.protocol.cells

    @property
    def source(self) -> Path:
        return self.root / FROZEN / "source"

    def folder(self, cell: Cell) -> Path:
        return self.root / RUNS / cell.name

    def plan_file(self, cell: Cell) -> Path:
        return self.root / FROZEN / "plans" / f"{cell.name}.json"

    def plan(self, cell: Cell) -> Plan:
        """The frozen plan, whose paths follow the sweep if that has moved."""
        file = self.plan_file(cell)
        document = read_json(file, newest_format=1)
        try:
            if (then := Path(self.manifest.folder)) != self.root:
                document = follow(document, then, self.root)
                document["recipe"]["output_dir"] = str(self.folder(cell))
            return Plan.model_validate(document)
        except (KeyError, TypeError, ValidationError) as error:
            raise InputError(f"{file} is not a plan that Sealrun wrote. Restore it from a copy.") from error

    def damage(self) -> Iterator[str]:
        """Every way in which the frozen files differ from the manifest."""
        manifest, folder = self.manifest, self.root / FROZEN
        if manifest.own_hash != manifest.sweep_id:
            yield f"{MANIFEST}: changed (it does not match its own hash)"
        found = {name for name in _files(folder) if name.endswith(_IMPORTED)}
        for name in sorted(found | manifest.files.keys()):
            if name not in manifest.files:
                yield f"{FROZEN}/{name}: extra"
            elif not (folder / name).is_file():
                yield f"{FROZEN}/{name}: missing"
            elif hash_file(folder / name) != manifest.files[name]:
                yield f"{FROZEN}/{name}: changed"

    def require_whole(self) -> None:
        if damage := list(self.damage()):
            raise SealrunError(
                "\n  ".join([f"{self.root} is no longer as it was frozen, so nothing was run:", *damage])
                + "\nRestore those files, or run the sweep with a new output_dir."
            )

    def command(self, *arguments: str) -> list[str]:
        """Runs the frozen copy of Sealrun. -P keeps the working folder, which may hold another, off the path."""
        path = os.pathsep.join(filter(None, [str(self.source), os.environ.get("PYTHONPATH")]))
        return ["env", f"PYTHONPATH={path}", sys.executable, "-P", "-m", "sealrun", *arguments]

    @property
    def is_executing(self) -> bool:
        """Whether this process is the frozen copy."""
        return PACKAGE.resolve().parent == self.source.resolve()


def is_sweep(path: Path) -> bool:
    return (path / MANIFEST).is_file() or (path / FROZEN / "plans").is_dir()


def open_sweep(path: Path) -> Sweep:
    if not is_sweep(path):
        raise InputError(f"{path} is not a sweep's folder: it has no {MANIFEST}. Give the sweep's output_dir.")
    try:
        return Sweep(path.resolve(), read_stored(Manifest, path / MANIFEST, FORMAT))
    except InputError as error:
        raise SealrunError(str(error)) from error


def freeze(root: Path, protocol: Protocol, plans: Sequence[Plan]) -> Sweep:
    """Writes `plans`, one for each cell, with the user's code and Sealrun's. It is all or nothing."""
    if os.pathsep in str(root):
        raise InputError(f'{root} holds a "{os.pathsep}", so Python cannot import from it. Choose another output_dir.')
    environment = {name: version for plan in plans for name, version in plan.environment.items()}
    place = _remote_name(root, plans, environment)
    for remote in sorted({plan.recipe.checkpoint.remote or "" for plan in plans} - {""}):
        make_room(remote, place)
    with staged(root / FROZEN) as folder:
        source = folder / "source" / "sealrun"
        shutil.copytree(PACKAGE, source, ignore=shutil.ignore_patterns("__pycache__"), copy_function=shutil.copyfile)
        if source_hash(source) != environment["sealrun_source"]:
            raise InputError(f"{PACKAGE} changed while the sweep was being planned. Run the command again.")
        (folder / "plans").mkdir()
        for cell, plan in zip(protocol.cells, plans, strict=True):
            code = {name: _freeze_code(name, digest, folder, root) for name, digest in plan.code.items()}
            placed = Plan.model_validate(_placed(plan.to_json(), root / RUNS / cell.name, place, code))
            # Not write_json: leaving `staged` syncs all the files in one go.
            (folder / "plans" / f"{cell.name}.json").write_bytes(placed.model_dump_json(indent=2).encode() + b"\n")
        manifest = Manifest(
            sweep_id="",
            created=timestamp(),
            folder=str(root),
            protocol=protocol,
            environment=environment,
            plans={cell.name: plan.plan_id for cell, plan in zip(protocol.cells, plans, strict=True)},
            files={name: hash_file(folder / name) for name in _files(folder)},
        )
        write_json(folder / "manifest.json", manifest.model_dump(mode="json") | {"sweep_id": manifest.own_hash})
    return open_sweep(root)


def _files(folder: Path) -> list[str]:
    return [name for name in entries(folder) if name != "manifest.json" and not is_visitor(name)]


def _freeze_code(name: str, digest: str, folder: Path, root: Path) -> str:
    """Copies the files of a scorer, a reward or a tool, and returns the name that the function has there."""
    function = UserFunction.named(name)
    inner = Path("code", digest[:12], function.file.name)
    if not (folder / inner).exists():
        if (sources := function.sources()).sha256 != digest:
            raise InputError(f"{function.file} changed while the sweep was being planned. Run the command again.")
        for path, source in sources.files.items():
            (copy := folder / inner.parent / path).parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(source)
    return str(UserFunction(root / FROZEN / inner, function.name))


def _remote_name(root: Path, plans: Sequence[Plan], environment: dict[str, str]) -> str:
    """The sweep's own place in checkpoint.remote. The same command on an empty machine arrives at the same one."""
    runs = [[plan.plan_id, plan.recipe.runtime.model_dump(mode="json")] for plan in plans]
    name = re.sub(r"[^\w.-]", "_", root.name, flags=re.ASCII)
    return f"{name}-{hash_value([str(root), runs, environment])[:12]}"


def _placed(plan: Json, folder: Path, place: str, code: dict[str, str]) -> Json:
    """Points a plan at its own folder, here and in the store, and at the frozen code. No path is part of its id."""
    recipe = plan["recipe"]
    recipe["output_dir"] = str(folder)
    if remote := recipe["checkpoint"]["remote"]:
        recipe["checkpoint"]["remote"] = f"{remote}/{place}/{folder.name}"
    for reward in recipe["rewards"] or ():
        reward["name"] = code.get(reward["name"], reward["name"])
    recipe["tools"] = recipe["tools"] and [code[name] for name in recipe["tools"]]
    recipe["environment"] = code.get(recipe["environment"])
    if evaluation := recipe["evaluation"]:
        evaluation["scorer"] = code.get(evaluation["scorer"], evaluation["scorer"])
    return plan | {"code": {code[name]: digest for name, digest in plan["code"].items()}}
