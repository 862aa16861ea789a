"""Settles a ported recipe's `dataset`, `data` and held-out rows, with a look at the files that are on this machine."""

import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from sealrun.data.columns import column_name, look_up
from sealrun.data.settings import DataSettings, HubDataset, Source
from sealrun.data.shapes import LEADING_COLUMNS, TRAINING
from sealrun.data.sources import find_files
from sealrun.data.suggest import are_turns, first_values, training_columns
from sealrun.errors import InputError
from sealrun.operations import recipe_file
from sealrun.operations.porting.ledger import Ledger
from sealrun.operations.porting.sources import Rows, evaluates, read_sources
from sealrun.operations.starter import FEWEST_PROMPTS_TO_SPLIT, held_out_share, method_for
from sealrun.plans.foreign_keys import PACKING, TRL
from sealrun.plans.methods.table import METHODS
from sealrun.storage import Json

_USUAL_SHARE = 0.05


class Datasets:
    def __init__(self, ledger: Ledger, data: Path | None, settings: DataSettings, allow_download: bool) -> None:
        """`data` and `settings` are what the command line says."""
        self.ledger, self.settings = ledger, settings
        self.training, self.held_out = read_sources(ledger)
        if data:
            self._replace_with(str(data.expanduser().absolute()))
        if not self.training:
            raise InputError(f"{ledger.path} names no rows to train on. Give them with --data FILE.")
        for rows in self.training + self.held_out:
            if isinstance(rows.source, HubDataset):
                rows.source = rows.source.model_copy(update={"allow_download": allow_download})
        self.first = self._peek(self.training[0].source)

    @property
    def method(self) -> str | None:
        """Their name for the method that the rows call for."""
        columns = self.settings.columns or {k: v for k, v in self.training[0].columns.items() if k != "text"}
        with suppress(InputError):
            if method := method_for(self.training[0].source, self.settings.model_copy(update={"columns": columns})):
                return method
        text = column_name(self.training[0].columns.get("text", "text"))
        is_text = text in self.first and not self.first.keys() & {*LEADING_COLUMNS, *self.settings.columns}
        by_file = self.ledger.tool == TRL and is_text and not self.settings.columns
        return "pt" if by_file or all(rows.is_text for rows in self.training) else None

    def settle(self, method: str) -> None:
        ledger, shape = self.ledger, resolve_name(METHODS[method]).conversations
        everything, given = self.training + self.held_out, self.settings.columns
        # Of several datasets, --column is for those that have its columns.
        owners = [rows for rows in everything if given and self._has(rows.source, given)]
        for rows in everything:
            self._settle_columns(rows, shape, takes_given=rows in owners or not owners)
        is_uniform = all(rows.columns == everything[0].columns for rows in everything)
        column_keys = [key for rows in everything for key in rows.column_keys]
        keys = [key for rows in self.training for key in rows.keys]
        if is_uniform and everything[0].columns:
            ledger.set(
                "data.columns", everything[0].columns, column_keys, "" if column_keys else "from the file's names"
            )
        elif is_uniform:
            ledger.skip(column_keys, "the rows are read without it")
        ledger.set("dataset", self._value(self.training, is_uniform), keys + column_keys * (not is_uniform))
        self._limit()
        self._hold_out(is_uniform)
        if shape:
            ledger.set("data.duplicates", "keep", note=f"{ledger.tool} trains on rows that repeat a prompt")
        else:
            ledger.skip(PACKING.split(), "documents are always joined and cut into windows of training.max_length")
        if shape and ledger.tool == TRL:
            self._as_trl_renders(shape is TRAINING)

    def absences(self) -> list[str]:
        found = []
        for rows in self.training + self.held_out:
            try:
                find_files(rows.source)
            except InputError as error:
                found.append(str(error))
        return found

    def _replace_with(self, path: str) -> None:
        """The file's names for the columns still hold, if these rows have them."""
        new, is_here = Rows(path, []), bool(self._peek(path))
        if old := next((rows for rows in self.training if not is_here or self._has(path, rows.columns)), None):
            new = replace(new, columns=old.columns, column_keys=old.column_keys, is_text=old.is_text)
        # Held-out rows that the file names by themselves stay; a split of the replaced dataset does not.
        splits = [rows for rows in self.held_out if "dataset_name" in rows.keys]
        for rows in self.training + splits:
            keys = [*rows.keys, *rows.column_keys, rows.limit[0] if rows.limit else ""]
            self.ledger.skip([key for key in keys if key not in new.column_keys], "--data takes its place")
        self.training, self.held_out = [new], [] if splits else self.held_out
        if not self.held_out:
            self.ledger.steps.clear()  # they were about the rows that are replaced

    def _peek(self, source: Source) -> Json:
        with suppress(InputError):
            return {column_name(key): value for key, value in first_values(source, self.settings.encoding, 100).items()}
        return {}

    def _has(self, source: Source, columns: dict[str, str]) -> bool:
        first = self._peek(source)
        return all(look_up(first, column_name(name)) is not None for name in columns.values())

    def _settle_columns(self, rows: Rows, shape: Any, *, takes_given: bool) -> None:
        columns = rows.columns
        if not shape:  # LLaMA-Factory's name for a document's text is that of an instruction
            columns = {"text": columns.get("text") or columns.get("instruction") or "text"}
        if shape:  # LLaMA-Factory names a dataset's columns for every stage at once
            columns = {ours: theirs for ours, theirs in columns.items() if ours in shape.columns}
        columns = {ours: theirs for ours, theirs in columns.items() if ours != theirs and (ours != "text" or not shape)}
        rows.columns, given = columns, self.settings.columns
        if given and takes_given:
            self.ledger.skip(rows.column_keys, "--column takes its place")
            rows.columns, rows.column_keys = given, []
        if shape is TRAINING and self._peek(rows.source):
            rows.columns = training_columns(rows.source, self.settings.model_copy(update={"columns": rows.columns}))

    def _value(self, datasets: list[Rows], is_uniform: bool) -> Any:
        places = [self._place(rows.source) for rows in datasets]
        if is_uniform and len(datasets) == 1:
            return places[0].get("path", places[0])
        if is_uniform and all(
            "path" in place and rows.weight is None for place, rows in zip(places, datasets, strict=True)
        ):
            return [path for place in places for path in _as_list(place["path"])]
        for place, rows in zip(places, datasets, strict=True):
            place |= {} if rows.weight is None or datasets is self.held_out else {"weight": rows.weight}
            place |= {"columns": rows.columns} if rows.columns and not is_uniform else {}
        return places

    def _place(self, source: Source) -> Json:
        if isinstance(source, HubDataset):
            return source.model_dump(exclude_none=True)
        paths = [recipe_file.relative(Path(path), self.ledger.folder) for path in _as_list(source)]
        return {"path": paths if len(paths) > 1 else paths[0]}

    def _limit(self) -> None:
        ledger, key = self.ledger, self.ledger.find("max_samples max_train_samples")
        limits = [(rows, rows.limit) for rows in self.training + self.held_out if rows.limit]
        if (count := ledger.get(key, float)) and math.isfinite(count):
            limits += [(rows, (key, int(count))) for rows in self.training]
        for rows, (key, most) in limits:
            if most >= (rows.count(self.settings.encoding) or most + 1):
                ledger.skip([key] if key not in ledger.left_out else [], "there are no more rows than that")
            elif self.training == [rows] and not ledger.value("stages.0.max_rows"):
                ledger.set("stages.0.max_rows", most, [key], "a fixed sample, where the file took the first rows")
            else:
                ledger.leave(
                    [key], "differs", "all the rows are used. A stage's max_rows bounds those of all its files"
                )

    def _hold_out(self, is_uniform: bool) -> None:
        ledger = self.ledger
        key = ledger.find("val_set_size val_size test_split_size dataset_mixture.test_split_size")
        size = ledger.get(key, float)
        if self.held_out:
            keys = [key for rows in self.held_out for key in rows.keys if key not in ledger.settings["dataset"].keys]
            ledger.set("evaluation.dataset", self._value(self.held_out, is_uniform), keys)
        elif size and size < 1:
            ledger.set("evaluation.split", size, [key])
        elif size and (total := self._total()):
            ledger.set("evaluation.split", float(f"{size / total:.6g}"), [key], f"{size:,} of {total:,} rows")
        elif size:
            ledger.set("evaluation.split", _USUAL_SHARE, [key], "a guess, since the rows cannot be counted here")
            ledger.steps.append(f"To hold out {size:,} rows, set evaluation.split to their share of all the rows.")
        elif evaluates(ledger) and ((total := self._total()) is None or total >= FEWEST_PROMPTS_TO_SPLIT):
            share = held_out_share(total) if total else _USUAL_SHARE
            ledger.set("evaluation.split", share, note="the file evaluates, and no held-out rows are named")
        if size == 0:
            ledger.skip([key], "no rows are held out")

    def _total(self) -> int | None:
        counts = [rows.count(self.settings.encoding) or 0 for rows in self.training]
        return min(sum(counts), self.ledger.value("stages.0.max_rows") or sum(counts)) if all(counts) else None

    def _as_trl_renders(self, has_targets: bool) -> None:
        ledger, prompt = self.ledger, self.first.get("prompt")
        is_text = isinstance(prompt, str) and not are_turns(prompt)
        if is_text and not self.training[0].columns and not ledger.find("system_prompt"):
            ledger.set("data.plain_text", True, note="TRL gives a prompt that is plain text no chat template")
        if has_targets and prompt is None and not ledger.find("assistant_only_loss"):
            why = "on rows of messages TRL trains every token, and Sealrun only the assistant's turns"
            if not self.first or self.first.keys() & {"messages", "conversations"}:
                ledger.defaults["assistant_only_loss"] = False
                ledger.leave(["assistant_only_loss"], "differs", why)


def _as_list(paths: str | list[str]) -> list[str]:
    return [paths] if isinstance(paths, str) else paths
