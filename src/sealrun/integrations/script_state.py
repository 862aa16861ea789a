"""A script's own state, as JSON and safetensors. Each rank has its own."""

import base64
import json
import random
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save

from sealrun.errors import InputError
from sealrun.storage import read_json

FORMAT = 1
_STEM = "script_state_"
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


def _refill(holder: Any, saved: Any) -> None:
    holder.clear()
    (holder.update if isinstance(holder, dict | set) else holder.extend)(saved)


def _set_tensor(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    tensor.data = saved.to(tensor.device)


_HOLDERS: dict[Any, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.Generator: (
        lambda each: each.bit_generator.state,
        lambda each, to: setattr(each.bit_generator, "state", to),
    ),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    torch.Generator: (lambda each: each.get_state(), lambda each, to: each.set_state(to)),
    torch.Tensor: (lambda each: each, _set_tensor),
    np.ndarray: (lambda each: each, np.copyto),
    dict: (dict, _refill),
    list: (list, _refill),
    set: (set, _refill),
    deque: (deque.copy, _refill),
}
"""How to read what changes in place, and to put it back there: the script may hold it under other names too."""


def _access(value: Any) -> tuple[Callable[[Any], Any], Callable[[Any, Any], Any]] | None:
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return lambda each: each.state_dict(), lambda each, to: each.load_state_dict(to)
    return next((ways for kind, ways in _HOLDERS.items() if isinstance(value, kind)), None)


class ScriptState:
    def __init__(self, state: Any, rank: int, size: int) -> None:
        if not (state is None or isinstance(state, dict) or _access(state)):
            raise InputError(
                f"state is of type {type(state).__name__}, which could not be changed in place on a resume.\n"
                "Give a dict, or an object with state_dict and load_state_dict."
            )
        self._state = state if state is None or isinstance(state, dict) else {"": state}
        self._rank, self._size = rank, size
        self._first_keys = list(self._state or {})
        self._encoded()  # now, and not after the hours before the first checkpoint

    def _encoded(self) -> tuple[list[Any], dict[str, torch.Tensor]]:
        entries, tensors = [], dict[str, torch.Tensor]()
        for key, value in (self._state or {}).items():
            place, ways = f"state[{key!r}]" if key != "" else "state", _access(value)
            entries.append([_encode(key, place, tensors), _encode(ways[0](value) if ways else value, place, tensors)])
        return entries, tensors

    def save(self, folder: Path) -> None:
        if self._state is not None:
            entries, tensors = self._encoded()
            removed = _encode([key for key in self._first_keys if key not in self._state], "state", tensors)
            document = {"format": FORMAT, "state": entries, "removed": removed}
            (folder / f"{_STEM}{self._rank}.json").write_text(json.dumps(document))
            # Under another ending, since some loaders take every .safetensors beside a model for its weights.
            (folder / f"{_STEM}{self._rank}.tensors").write_bytes(save(tensors))

    def load(self, folder: Path) -> None:
        """A key that the script has gained since keeps its value."""
        files = sorted(folder.glob(f"{_STEM}*.json"))
        if self._state is None or not files:
            return
        file = folder / f"{_STEM}{self._rank}.json"
        if len(files) != self._size:
            if len({(each.read_bytes(), each.with_suffix(".tensors").read_bytes()) for each in files}) > 1:
                raise InputError(
                    f"{folder} has another state for each of {len(files):,} ranks, and this start has {self._size:,}.\n"
                    f"Start {len(files):,} again."
                )
            file = files[0]
        tensors = load(file.with_suffix(".tensors").read_bytes())
        document = read_json(file, newest_format=FORMAT)
        for key in _decode(document["removed"], tensors):
            self._state.pop(key, None)
        for entry in document["state"]:
            key, saved = (_decode(part, tensors) for part in entry)
            if (ways := _access(holder := self._state.get(key))) and _fits(holder, saved):
                ways[1](holder, saved)
            else:
                self._state[key] = saved


def _fits(holder: Any, saved: Any) -> bool:
    """The script may have put another kind of value under that key, such as None in place of a list."""
    if isinstance(holder, np.ndarray):
        return isinstance(saved, np.ndarray) and (saved.shape, saved.dtype) == (holder.shape, holder.dtype)
    kinds = [kind for kind in (torch.Tensor, dict, list, set, deque) if isinstance(holder, kind)]
    return hasattr(holder, "load_state_dict") or not kinds or isinstance(saved, kinds[0])


def _encode(value: Any, place: str, tensors: dict[str, torch.Tensor]) -> Any:
    """What JSON would change or lose becomes a list that begins with its kind."""
    kind = type(value).__name__
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSUMm":
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return ["numpy", value.dtype.str, shape, base64.b64encode(value.tobytes()).decode()]
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return value if np.isfinite(value) else ["float", str(value)]
    if type(value) is bytes:
        return ["bytes", base64.b64encode(value).decode()]
    if isinstance(value, torch.Tensor):
        tensors[name := str(len(tensors))] = value.detach().to("cpu", copy=True).contiguous()
        return ["tensor", name]
    if type(value) in _MAPPINGS.values():
        return [kind, *([_encode(part, f"{place}[{pair[0]!r}]", tensors) for part in pair] for pair in value.items())]
    if type(value) in (*_COLLECTIONS.values(), deque):
        items = [_encode(item, f"{place}[{number}]", tensors) for number, item in enumerate(value)]
        items = sorted(items, key=json.dumps) if isinstance(value, set | frozenset) else items
        return [kind, value.maxlen, *items] if type(value) is deque else [kind, *items]
    raise InputError(
        f"{place} is of type {kind}, which only a pickle could hold, and SealCallback writes none.\n"
        "Keep numbers, text, tensors and arrays, in lists and dicts. An object with state_dict and load_state_dict "
        "can stand directly under a key of state."
    )


def _decode(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    match value:
        case ["numpy", dtype, shape, text]:
            array = np.frombuffer(base64.b64decode(text), dtype).copy()
            return array[0] if shape is None else array.reshape(shape)
        case ["float", text]:
            return float(text)
        case ["bytes", text]:
            return base64.b64decode(text)
        case ["tensor", name]:
            return tensors[name].clone()
        case ["deque", most, *items]:
            return deque((_decode(item, tensors) for item in items), most)
        case [kind, *pairs] if kind in _MAPPINGS:
            return _MAPPINGS[kind]({_decode(key, tensors): _decode(item, tensors) for key, item in pairs})
        case [kind, *items]:
            return _COLLECTIONS[kind](_decode(item, tensors) for item in items)
    return value
