"""Rounds a whole export to 16 bits, unless that would undo too much of the training.

A fixed tolerance cannot tell: what a small update did may itself be within it. So the rounding is measured against
the training, each by how far it moves the model's predictions on some of the run's rows and the fingerprint's text.
"""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from sealrun.errors import InputError, SealrunError
from sealrun.models.fingerprint import predictions, reload
from sealrun.models.loading import HOST, context_length, load_model
from sealrun.models.reading import stored_dtype
from sealrun.models.trained import export_renderer, sample_rows
from sealrun.models.vocabulary import embedded
from sealrun.plans.origin import Origin
from sealrun.plans.pins import ModelPin
from sealrun.plans.plan import Plan
from sealrun.storage import read_json, scratch, write_json

HARMLESS, RUINOUS = 0.1, 0.5
"""Shares of training's effect. Rounding that erases an update has a share of 1."""
_MOST_EFFECT = 1.0
"""However far training went, rounding may move the model no further than that share of this."""
_ROWS, _LONGEST, _ANSWER = 4, 2048, 32
_INDEX = "model.safetensors.index.json"


class _Text(NamedTuple):
    ids: list[int]
    first: int
    """The place of the first token whose prediction counts."""


class Rounded(NamedTuple):
    dtype: str
    difference: float | None = None
    share: float | None = None
    note: str | None = None


def round_export(folder: Path, asked: str | None, plan: Plan, origin: Origin) -> Rounded:
    """`folder` holds the model in float32. The model that the run started from gives the default dtype."""
    unchanged, start, expected = Rounded("float32"), plan.model, origin.fingerprint
    if asked == "float32" or not (asked or start.weights):
        return unchanged
    try:
        stored, wide = _stored(start)
        if (name := asked or stored) == "float32":
            return unchanged
        texts = _texts(folder, plan, origin)
        before = _before_training(start, texts) if start.weights else None
    except InputError as error:
        cause = f"rounding cannot be checked without the run's starting model: {str(error).splitlines()[0]}"
        if asked:
            raise InputError(f"--dtype {asked}: {cause}\nPut that model back, or leave out --dtype.") from error
        return unchanged._replace(note=f"The weights stay float32, as {cause}")
    exact = _predict(reload(folder, expected).model, texts)
    effect = math.inf if before is None else _distance(exact, before)
    with scratch(folder / "rounded") as trial:
        _write_rounded(folder, trial, name, wide)
        found = reload(trial, expected, tolerance=None)
        drift = _distance(exact, _predict(found.model, texts))
        share = drift and drift / max(min(effect, _MOST_EFFECT), 1e-12)
        harm = f"rounding to {name} moves the model's predictions up to {share:.0%} as far as training did"
        harm = harm if math.isfinite(share) else f"some weights are too large for {name}"
        if not share <= (RUINOUS if asked else HARMLESS):
            if asked:
                raise SealrunError(f"Nothing was written, as {harm}.\nLeave out --dtype, or give --dtype float32.")
            return unchanged._replace(note=f"The weights stay float32, as {harm}. The limit is {HARMLESS:.0%}.")
        for path in trial.iterdir():
            if not path.is_symlink():
                path.replace(folder / path.name)
    note = f"{harm.capitalize()}. Check it: `sealrun eval OUT --data FILE --against RUN`." if share > HARMLESS else None
    return Rounded(name, found.difference, share, note)


def _stored(start: ModelPin) -> tuple[str, set[str]]:
    """The dtype of the start's matrices, and the tensors that it keeps in float32 beside narrower ones."""
    if start.weights is None:
        return "float32", set()
    wide: set[str] = set()
    with start.weights.opened() as source:
        for path in source.glob("model*.safetensors"):
            with safe_open(path, "pt") as file:
                wide |= {key for key in list(file.keys()) if file.get_slice(key).get_dtype() == "F32"}
        name = str(stored_dtype(source)).removeprefix("torch.")
    return name, set() if name == "float32" else wide


def _texts(folder: Path, plan: Plan, origin: Origin) -> list[_Text]:
    """Training shows most on its own rows. Without them it looks smaller, so the check is only stricter."""
    texts = [_Text(origin.fingerprint["ids"], 1)]
    room = min(_LONGEST, context_length(AutoConfig.from_pretrained(folder)) or _LONGEST) - _ANSWER
    with suppress(InputError):
        if not (rows := sample_rows(plan, _ROWS)[-_ROWS:]):
            return texts
        renderer = export_renderer(folder, origin)
        for row in rows:
            with suppress(InputError):  # training may have dropped it
                if len(prompt := renderer.prompt(row, room)) <= room:
                    whole = renderer.sequences(row)[-1].ids if row.trained else [*prompt, 0]
                    texts.append(_Text(list(whole[: len(prompt) + _ANSWER]), len(prompt)))
    return texts


def _before_training(start: ModelPin, texts: list[_Text]) -> torch.Tensor:
    return _predict(load_model(start, HOST, narrow=not (start.adapter or start.quantization)), texts)


def _predict(model: Any, texts: list[_Text]) -> torch.Tensor:
    last = embedded(model) - 1  # training may have added tokens
    return torch.cat(
        [predictions(model, [min(token, last) for token in ids])[first - 1 :].clone() for ids, first in texts]
    )


def _distance(trained: torch.Tensor, other: torch.Tensor) -> float:
    """The root of the mean divergence, which grows in step with a small change of the weights."""
    shared = min(trained.shape[1], other.shape[1])
    ours, theirs = (table[:, :shared].double().log_softmax(-1) for table in (trained, other))
    return float((ours.exp() * (ours - theirs)).sum(-1).mean().clamp(min=0).sqrt())


def _write_rounded(folder: Path, trial: Path, name: str, wide: set[str]) -> None:
    """`trial` gets the files that change, and links to the others."""
    trial.mkdir()
    size = 0
    for path in folder.glob("model*.safetensors"):
        tensors = load_file(path)
        for key in tensors.keys() - wide:
            tensors[key] = tensors[key].to(getattr(torch, name)) if tensors[key].is_floating_point() else tensors[key]
        size += sum(tensor.nbytes for tensor in tensors.values())
        save_file(tensors, trial / path.name, metadata={"format": "pt"})
    write_json(trial / "config.json", _in_dtype(read_json(folder / "config.json"), name) | {"dtype": name})
    if (folder / _INDEX).exists():
        index = read_json(folder / _INDEX)
        write_json(trial / _INDEX, index | {"metadata": index["metadata"] | {"total_size": size}})
    for path in folder.iterdir():
        if not path.name.startswith(".") and not (trial / path.name).exists():
            (trial / path.name).symlink_to(path)


def _in_dtype(config: Any, name: str) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: name if key == "dtype" else _in_dtype(value, name) for key, value in config.items()}
