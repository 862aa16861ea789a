"""Reads where each tool's rows lie, and what it calls their columns."""

import math
import re
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from sealrun.addresses import harmless, shown
from sealrun.data.readers import read_records
from sealrun.data.settings import HubDataset, Source
from sealrun.data.sources import find_files
from sealrun.data.spellings import ROLES, SWITCHES
from sealrun.errors import InputError, near_miss
from sealrun.hub_layout import choose_files
from sealrun.operations.porting.ledger import Ledger
from sealrun.plans.documents import read_document
from sealrun.plans.foreign_keys import AXOLOTL, LLAMA_FACTORY

_BUILDERS = ("json", "csv", "parquet", "text")
_LOOKS_LOCAL = re.compile(r"[./~].*|.*/.*/.*|.*\.(jsonl?|csv|tsv|parquet|txt|gz)")
_SLICE = re.compile(r"(?P<split>\w+)(\[:(?P<rows>\d+)\])?")
_AXOLOTL_COLUMNS = {
    "field_messages": "messages",
    "field_system": "system",
    "field_tools": "tools",
    "field": "text",
    "text_column": "text",
    **{f"type.field_{name}": name for name in ("instruction", "input", "output", "system", "prompt", "completion")},
    **{f"{at}field_{name}": name for at in ("", "type.") for name in ("chosen", "rejected", "label")},
}
_FACTORY_COLUMNS = {
    "prompt": "instruction",
    "query": "input",
    "response": "output",
    "kto_tag": "label",
    **{name: name for name in ("history", "messages", "system", "tools", "chosen", "rejected")},
}
_TURN_WORDS = {"role", "from", "content", "value", *ROLES, *SWITCHES}
_AXOLOTL_TURNS = "message_property_mappings message_field_role message_field_content message_field_training roles"
_INFO = "dataset_info.json"


@dataclass
class Rows:
    """One dataset of the file."""

    source: Source
    keys: list[str]
    """Those that say where it lies."""
    columns: dict[str, str] = field(default_factory=dict)
    column_keys: list[str] = field(default_factory=list)
    weight: float | None = None
    limit: tuple[str, int] | None = None
    """The key that keeps only the first rows, and how many."""
    is_text: bool = False

    def count(self, encoding: str) -> int | None:
        """None if it is not on this machine."""
        total = 0
        with suppress(InputError):
            for path in find_files(self.source)[0]:
                with closing(read_records(path, encoding)) as records:
                    total += sum(1 for _ in records)
        return total or None


def read_sources(ledger: Ledger) -> tuple[list[Rows], list[Rows]]:
    """Those to train on, and those to hold out."""
    if ledger.tool == LLAMA_FACTORY:
        return _factory(ledger, "dataset"), _factory(ledger, "eval_dataset")
    if ledger.tool == AXOLOTL:
        return _axolotl(ledger, "datasets") + _axolotl(ledger, "pretraining_dataset"), _axolotl(ledger, "test_datasets")
    return _trl(ledger)


def _trl(ledger: Ledger) -> tuple[list[Rows], list[Rows]]:
    training, held_out = [], []
    for at in [*_entries(ledger, "datasets"), *_entries(ledger, "dataset_mixture.datasets")]:
        training.append(rows := _listed(ledger, at))
        rows.weight = ledger.get(f"{at}fraction", float)
        rows.keys.append(f"{at}fraction")
        ledger.skip([f"{at}columns"], "`sealrun plan` names the columns that are not read")
        _whole(ledger, f"{at}weight")
    for key in [key for key in ledger.given if key.startswith("dataset_mixer.")]:
        training.append(Rows(_source(ledger, key.partition(".")[2]), []))
        _whole(ledger, key)
    keys = {"config": "dataset_config", "split": "dataset_train_split"}
    if training:
        ledger.skip(["dataset_name"], "the list of datasets takes its place")
    elif key := ledger.find("dataset_name train_file"):
        training = [_named(ledger, key, **keys)]
        if evaluates(ledger) and not isinstance(training[0].source, str):  # one file has no splits
            ledger.defaults["dataset_test_split"] = "test"
            held_out = [_named(ledger, key, **keys | {"split": "dataset_test_split"})]
    if "validation_file" in ledger.given:
        held_out = [_named(ledger, "validation_file")]
    for ours, names in {"text": "dataset_text_field", "prompt": "prompt_column dataset_prompt_column"}.items():
        for rows in training + held_out:
            _column(ledger, rows, ours, ledger.find(names))
    return training, held_out


def evaluates(ledger: Ledger) -> bool:
    """Whether the Trainer was told to."""
    return ledger.given.get(ledger.find("eval_strategy evaluation_strategy")) in ("steps", "epoch")


def _whole(ledger: Ledger, key: str) -> None:
    if ledger.get(key, float) == 1:
        ledger.skip([key], "all the rows are used")
    elif key in ledger.given:
        ledger.leave([key], "differs", "all the rows are used, not a share of them")


def _axolotl(ledger: Ledger, key: str) -> list[Rows]:
    if isinstance(ledger.given.get(key), str):
        ledger.given[key] = [{"path": ledger.given[key]}]
    found = []
    for at in _entries(ledger, key):
        found.append(rows := _listed(ledger, at))
        ledger.open(f"{at}type")
        kind = ledger.get(f"{at}type", str) or ""
        rows.is_text = key == "pretraining_dataset" or kind in ("completion", "pretrain")
        for theirs, ours in _AXOLOTL_COLUMNS.items():
            _column(ledger, rows, ours, at + theirs)
        if rows.is_text or kind.startswith(("chat_template", "sharegpt", "user_defined")):
            ledger.skip([f"{at}type"], "a row's shape is recognised from its columns")
        elif kind:
            ledger.leave(
                [f"{at}type"], "differs", "rows get the model's chat template, not this type's wording or code"
            )
        formats = [name for name in ledger.given if name.startswith(f"{at}type.") and name.endswith("format")]
        ledger.leave(formats, "differs", "rows get the model's chat template, not this wording")
        if system := ledger.get(f"{at}type.system_prompt", str):
            ledger.set("data.system", system, [f"{at}type.system_prompt"])
        ledger.skip([f"{at}ds_type"], "a file's format is recognised")
        _spellings(ledger, [at + name for name in _AXOLOTL_TURNS.split()])
    return found


def _factory(ledger: Ledger, key: str) -> list[Rows]:
    if not (names := ledger.names(key)):
        return []
    folder = ledger.get("dataset_dir", str) or "data"
    if folder == "ONLINE":
        return [Rows(HubDataset(hub=name), [key, "dataset_dir"]) for name in names]
    info = next(filter(Path.is_file, [ledger.locate(f"{folder}/{_INFO}"), ledger.path.with_name(_INFO)]), None)
    if info is None:
        ledger.steps.append(
            f"There is no {folder}/{_INFO} here, so the files of {key} are a guess. Correct them in the recipe, or "
            "port it again from LLaMA-Factory's folder."
        )
        return [Rows(str(ledger.locate(f"{folder}/{name}.json")), [key, "dataset_dir"]) for name in names]
    entries, found = read_document(info), []
    for name in names:
        if not isinstance(entries.get(name), dict):
            ledger.steps.append(f'{info} has no "{name}", so its file is a guess. {near_miss(name, entries)}')
            found.append(Rows(str(info.with_name(f"{Path(name).name}.json")), [key, "dataset_dir"]))
            continue
        at = f"dataset_info.{name}."
        ledger.add(at[:-1], entries[name], nested=True)
        found.append(rows := _factory_entry(ledger, at, info.parent))
        rows.keys += [key, "dataset_dir"]
    if key == "dataset" and str(ledger.given.get("mix_strategy")).startswith("interleave"):
        shares = ledger.names("interleave_probs") or ["1"] * len(found)
        if len(shares) != len(found) or not all(re.fullmatch(r"\d*\.?\d+", share) for share in shares):
            raise InputError(f"{ledger.path}: interleave_probs must have one number for each dataset. Correct it.")
        for rows, share in zip(found, shares, strict=True):
            rows.weight, rows.keys = float(share), [*rows.keys, "mix_strategy", "interleave_probs"]
    return found


def _factory_entry(ledger: Ledger, at: str, folder: Path) -> Rows:
    if f"{at}hf_hub_url" in ledger.given:
        rows = _named(ledger, f"{at}hf_hub_url", config=f"{at}subset", split=f"{at}split", folder=f"{at}folder")
        ledger.skip([f"{at}ms_hub_url", f"{at}om_hub_url"], "the Hugging Face Hub's copy is read")
    else:
        path = folder / (ledger.get(f"{at}file_name", str) or f"{at.split('.')[1]}.json")
        rows = Rows(str(path / "*" if path.is_dir() else path), [f"{at}file_name"])
    ledger.open(f"{at}columns")
    ledger.open(f"{at}tags")
    for theirs, ours in _FACTORY_COLUMNS.items():
        _column(ledger, rows, ours, f"{at}columns.{theirs}")
    if (count := ledger.get(f"{at}num_samples", float)) and math.isfinite(count):
        rows.limit = f"{at}num_samples", int(count)
    ledger.skip([f"{at}formatting", f"{at}ranking"], "a row's shape is recognised from its columns")
    ledger.skip([f"{at}file_sha1"], "the plan hashes the rows")
    _spellings(ledger, [key for key in ledger.given if key.startswith(f"{at}tags.")])
    return rows


def _entries(ledger: Ledger, key: str) -> Iterator[str]:
    """Opens a list of datasets, and yields how the keys of each begin."""
    entries = ledger.get(key, list) or []
    ledger.given.pop(key, None)
    for number, entry in enumerate(entries):
        ledger.add(f"{key}.{number}", entry if isinstance(entry, dict) else {"path": entry}, nested=True)
        yield f"{key}.{number}."


def _listed(ledger: Ledger, at: str) -> Rows:
    """An entry with the arguments of `datasets.load_dataset`."""
    if not (key := ledger.find(f"{at}path {at}id")):
        raise InputError(f"{ledger.path}: {at}path is missing. Add it.")
    config, split = ledger.find(f"{at}name {at}config"), ledger.find(f"{at}split {at}train_on_split")
    return _named(ledger, key, config, split, f"{at}data_dir", f"{at}data_files", f"{at}revision")


def _named(
    ledger: Ledger, key: str, config: str = "", split: str = "", folder: str = "", files: str = "", revision: str = ""
) -> Rows:
    """Every argument is a key of the file."""
    written = ledger.get(split, str) or "train"
    part, whole = re.split(r"\W", written)[0], _SLICE.fullmatch(written)
    if isinstance(by_split := ledger.given.get(files), dict):
        ledger.given[files] = by_split.get(part, [])
    inside = ledger.get(folder, str) or ledger.get(config, str)
    start = f"{inside}/" if inside and inside != "default" else ""
    patterns = ledger.names(files) or ([f"{start}*{part}[-.]*"] if start or part != "train" else [])
    source = _source(ledger, ledger.get(key, str) or "", patterns, bool(ledger.names(files)), ledger.get(revision, str))
    rows = Rows(source, [key, config, folder, files, revision])
    if not whole:
        ledger.leave([split], "differs", f"all of the split {part} is used. A stage's max_rows takes fewer rows")
    elif whole["rows"]:
        rows.limit = split, int(whole["rows"])
    else:
        rows.keys.append(split)
    return rows


def _source(
    ledger: Ledger, name: str, patterns: list[str] | None = None, are_files: bool = False, revision: str | None = None
) -> Source:
    if "://" in name:
        path = Path.cwd() / (PurePosixPath(harmless(name)).name or "train.jsonl")
        ledger.steps += [] if path.exists() else [f"Copy {shown(name)} to {path}: rows are read from files or the Hub."]
        return str(path)
    path = ledger.locate(name)
    is_local = name in _BUILDERS or path.exists() or _LOOKS_LOCAL.fullmatch(name)
    if not is_local:
        return HubDataset(hub=name, revision=revision, files=patterns or None)
    if patterns and are_files:
        return [str(path / each if (path / each).exists() else ledger.locate(each)) for each in patterns]
    if not path.is_dir():
        return str(path)
    listed = sorted(str(file.relative_to(path)) for file in path.rglob("*") if file.is_file())
    try:
        return [str(path / file) for file in choose_files(name, listed, patterns)]
    except InputError:
        return str(path / (patterns[0] if patterns else "*.jsonl"))  # planning says that nothing matches


def _column(ledger: Ledger, rows: Rows, ours: str, key: str) -> None:
    if theirs := ledger.get(key, str):
        rows.columns[ours] = theirs
        rows.column_keys.append(key)


def _spellings(ledger: Ledger, keys: list[str]) -> None:
    """Keys that name the fields and roles of a conversation's turns."""
    for key in filter(ledger.given.__contains__, keys):
        if _TURN_WORDS.issuperset(re.findall(r"\w+", str(ledger.given[key]).lower())):
            ledger.skip([key], "these names of fields and roles are read as they are")
        else:
            ledger.leave([key], "differs", "a turn needs role and content, or from and value, and the usual roles")
