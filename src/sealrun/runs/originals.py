"""Finds the very bytes that a seal covers, for a small file that was reformatted, damaged or deleted."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from pydantic import Field

from sealrun.errors import InputError
from sealrun.plans.plan import Plan, read_plan
from sealrun.runs.chain import each_seal, final_seal, newest_seal, read_record
from sealrun.runs.layout import PLAN, QUARANTINE, RECORD
from sealrun.runs.seals import FORMAT, Damaged, RunRecord, S, digest_of, parse_stamped
from sealrun.settings import Section
from sealrun.storage import Json, hash_value, read_json

_LARGEST = 256 << 20


def spellings(path: Path) -> Iterator[bytes]:
    """A JSON file as it is, and then as it may have been before a formatter or a change of line ends."""
    if path.is_file() and path.stat().st_size < _LARGEST:
        content = path.read_bytes()
        yield from (content, content.replace(b"\r\n", b"\n"))
        with suppress(ValueError, RecursionError):
            for escaped in (True, False):
                text = json.dumps(json.loads(content), indent=2, ensure_ascii=escaped).encode()
                yield from (text + b"\n", text)


def matching(sha256: str, candidates: Iterable[bytes]) -> bytes | None:
    return next((content for content in candidates if digest_of(content).sha256 == sha256), None)


def original_stamped(kind: type[S], path: Path) -> S | None:
    for content in spellings(path):
        with suppress(Damaged):
            return parse_stamped(kind, content, str(path))
    return None


def sealed_plan_hash(run: Path) -> str | None:
    """What plan.json must hash to. None until there is a seal."""
    if not (head := final_seal(run) or newest_seal(run)):
        return None
    record = read_record(run)
    return record.plan_hash(head) if record and record.owns(head) else head.plan_sha256


def original_plan(run: Path, *guesses: bytes) -> bytes | None:
    sha256 = sealed_plan_hash(run)
    kept = (seal.plan.encode() for seal in each_seal(run) if seal.plan)
    spare = (content for path in run.glob(f"{QUARANTINE}/*/{PLAN}.spare*") for content in spellings(path))
    return matching(sha256, chain(spellings(run / PLAN), kept, spare, guesses)) if sha256 else None


class _Stage(Section):
    name: str
    updates: int = Field(ge=0, le=2**53)


class _Outline(Section):
    """The plan of a run that has no recipe."""

    format: int
    plan_id: str
    definition: Json
    total_updates: int = Field(ge=0, le=2**53)
    stages: list[_Stage]
    environment: dict[str, str]
    created: str = ""


def known_plan(run: Path) -> Json:
    """The run's plan as it was sealed. Failing that, plan.json if it still is a plan, and else nothing."""
    with suppress(OSError, ValueError, RecursionError, InputError, TypeError, KeyError):
        if original := original_plan(run):
            return dict(json.loads(original))
        plan = json.loads((run / PLAN).read_bytes())
        read_plan(run, plan) if "recipe" in plan else _Outline.model_validate(plan)
        if hash_value(plan["definition"]) == plan["plan_id"] and plan["format"] == FORMAT:
            return dict(plan)
    return {}


def owner(run: Path) -> str | None:
    """The id of the plan whose run this is. One file that was damaged or mixed up is outvoted by the others."""
    seal, record = newest_seal(run), original_stamped(RunRecord, run / RECORD)
    if seal and record and record.owns(seal):
        return record.plan_id
    ids = [each.plan_id for each in (seal, record) if each]
    with suppress(InputError):
        ids += [plan_id] if isinstance(plan_id := read_json(run / PLAN).get("plan_id"), str) else []
    return max(ids, key=ids.count, default=None)


def require_known_format(run: Path) -> None:
    """The plan of a later release is no damage to repair."""
    try:
        found = read_json(run / PLAN).get("format")
    except InputError:
        return
    if type(found) is int and found > FORMAT:
        read_json(run / PLAN, newest_format=FORMAT)


def plan_of(run: Path) -> Plan:
    """The plan of a run that was trained from a recipe."""
    require_known_format(run)
    if (plan := known_plan(run)) and plan["plan_id"] == owner(run):
        return read_plan(run, plan)
    raise InputError(
        f"{run / PLAN} is missing or damaged, and no seal holds a copy.\n"
        "Run `sealrun train` on the run's recipe, which writes it again and keeps all that was trained."
    )
