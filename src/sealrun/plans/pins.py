"""Pins a model to a Hub commit or to file hashes, and checks later that it still is that."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from sealrun import hub
from sealrun.errors import InputError
from sealrun.plans.documents import read_stored
from sealrun.plans.origin import FORMAT, ORIGIN_FILE, Ancestor, Origin
from sealrun.plans.quantization import require_quantization, stored_format
from sealrun.plans.recipe import ModelSettings
from sealrun.settings import Section, split_step
from sealrun.storage import Json, hash_file, hash_value, read_json

TOKENIZER_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model", "*.tiktoken"]
_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
WEIGHT_FILES = ["*.safetensors"]
_ADAPTER_CONFIG = "adapter_config.json"
_NOT_OF_THE_MODEL = {ORIGIN_FILE, "trainer_state.json", "recipe.json", "plan.json", "result.json"}


class Pin(Section):
    name: str
    """A Hub name, or an absolute folder."""
    commit: str | None = None
    files: dict[str, str] = {}
    patterns: list[str]
    allow_download: bool = False

    @property
    def identity(self) -> Json:
        if self.commit:
            return {"name": self.name, "commit": self.commit}
        return {"files": {name: digest for name, digest in self.files.items() if name != _ADAPTER_CONFIG}}

    @contextmanager
    def opened(self, patterns: list[str] | None = None) -> Iterator[Path]:
        """The folder to load from. Leaving the block proves that what was loaded is what was pinned."""
        patterns = patterns or self.patterns
        if self.commit:
            yield hub.fetch(self.name, self.commit, patterns, kind="model", allow_download=self.allow_download)
            return
        pinned = {name: digest for name, digest in self.files.items() if _matches(name, patterns)}
        folder = _where_kept(Path(self.name), pinned)
        before = _stamps(folder, patterns)
        try:
            yield folder
        finally:  # also after a failure, which a changed file explains best
            found = {name: hash_file(folder / name) for name in _stamps(folder, patterns)}
            changed = set(found.items()) ^ set(pinned.items())
            touched = set(before.items()) ^ set(_stamps(folder, patterns).items())
            if names := sorted({name for name, _ in [*changed, *touched]}):
                raise InputError(
                    f"{folder}: {', '.join(names)} changed after planning, so this is not the planned model.\n"
                    "Put the files back, or plan again with a new output_dir."
                )


class ModelPin(Section):
    weights: Pin | None = None
    config: Json | None = None
    quantization: Literal["nf4"] | None = None
    """Of the weights, under the adapter."""
    adapter: Pin | None = None
    """A LoRA adapter, which is merged into the weights when they are loaded."""
    adapter_settings: str | None = None
    tokenizer: Pin
    origin: Origin | None = None
    """If Sealrun made this model."""

    @property
    def lineage(self) -> list[Ancestor]:
        """The runs behind this model, oldest first."""
        if self.origin is None:
            return []
        return [*self.origin.lineage, Ancestor(**self.origin.model_dump(include=set(Ancestor.model_fields)))]

    @property
    def folder(self) -> Path:
        """Of a local model: the one that was named."""
        return Path((self.adapter or self.weights or self.tokenizer).name)

    @property
    def pins(self) -> list[Pin]:
        return [pin for pin in (self.weights, self.adapter, self.tokenizer) if pin]

    @property
    def identity(self) -> Json:
        parts = {
            "weights": self.weights and self.weights.identity,
            "config": self.config,
            "quantization": self.quantization,
            "adapter": self.adapter and self.adapter.identity | {"settings": self.adapter_settings},
            "tokenizer": self.tokenizer.identity,
            "lineage": [run.model_dump() for run in self.lineage],
        }
        return {key: value for key, value in parts.items() if value}


def pin_model(settings: ModelSettings, earlier: ModelPin | None = None) -> ModelPin:
    """`earlier` is what an existing run pinned for the same settings: its Hub commits and its choice of files stay."""
    tokenizer_files = earlier.tokenizer.patterns if earlier else [*TOKENIZER_FILES, _NAMED_TEMPLATES]
    commits = {pin.name: pin.commit for pin in earlier.pins} if earlier else {}

    def pin(name: str, revision: str | None, patterns: list[str]) -> Pin:
        return pin_files(name, commits.get(name) or revision, patterns, allow_download=settings.allow_download)

    def tokenizer_of(model: Pin) -> Pin:
        if model.commit:
            return model.model_copy(update={"patterns": tokenizer_files})
        return pin_files(model.name, None, tokenizer_files, allow_download=False)

    everything = TOKENIZER_FILES + WEIGHT_FILES
    tokenizer = None
    if settings.tokenizer:
        tokenizer = pin(settings.tokenizer, None if settings.name else settings.revision, tokenizer_files)
    if settings.name is None:
        assert tokenizer is not None
        return ModelPin(config=settings.config, tokenizer=tokenizer)

    settled = earlier.folder if earlier and split_step(settings.name) else replaced_model(settings.name, earlier)
    named = pin(str(settled or _model_folder(settings.name)), settings.revision, everything)
    origin_file = Path(named.name, ORIGIN_FILE)
    origin = read_stored(Origin, origin_file, FORMAT) if not named.commit and origin_file.exists() else None
    if _ADAPTER_CONFIG not in named.files:
        _require_weights(named, settings.quantization)
        tokenizer = tokenizer or tokenizer_of(named)
        return ModelPin(weights=named, quantization=settings.quantization, tokenizer=tokenizer, origin=origin)

    config = read_json(Path(named.name) / _ADAPTER_CONFIG)
    if config.get("peft_type") != "LORA" or not config.get("base_model_name_or_path"):
        raise InputError(f"{named.name} is not a LoRA adapter with a named base. Merge it into its base with PEFT.")
    base_name, revision = config.pop("base_model_name_or_path"), config.pop("revision", None)
    if origin and Path(base_name).is_absolute():
        place = local_input(base_name, Path(named.name), origin)
        base_name = str(_where_kept(place, (origin.base or {}).get("files", {})))
    base = pin(base_name, revision, everything)
    quantization = settings.quantization or (origin.quantization if origin else None)
    _require_weights(base, quantization)
    if origin and origin.base != base.identity:
        raise InputError(f"{base.name} changed after {named.name} was trained on it. Put the earlier files back.")
    return ModelPin(
        weights=base,
        quantization=quantization,
        adapter=named,
        adapter_settings=hash_value(
            {key: config.get(key) for key in ("r", "lora_alpha", "use_rslora")}
            | {key: config[key] for key in ("alpha_pattern", "rank_pattern", "use_dora") if config.get(key)}
        ),
        tokenizer=tokenizer or tokenizer_of(named if "tokenizer_config.json" in named.files else base),
        origin=origin,
    )


def stated_stop_ids(model: ModelPin) -> list[int]:
    """The tokens at which a model's own files say that it stops."""
    found: dict[str, list[Any]] = {"generation_config.json": [], "config.json": []}
    for pin in filter(None, (model.adapter, model.tokenizer, model.weights)):
        with pin.opened(["*config.json"]) as folder:
            for name, stated in found.items():
                stated += [read_json(folder / name).get("eos_token_id")] if (folder / name).exists() else []
    stops: Any = next((stops for stated in found.values() for stops in stated if stops is not None), [])
    return stops if isinstance(stops, list) else [stops]


def pin_files(name: str, revision: str | None, patterns: list[str], *, allow_download: bool) -> Pin:
    folder = Path(name)
    if not folder.is_absolute():
        try:
            commit = hub.pin(name, revision, kind="model", allow_download=allow_download)
        except InputError as error:
            raise InputError(f'model: no folder is named "{name}", so it is taken as a Hub name.\n{error}') from error
        return Pin(name=name, commit=commit, patterns=patterns, allow_download=allow_download)
    if not folder.is_dir():
        raise InputError(f"model: the folder {folder} does not exist. Give a model's folder, a run, or a Hub name.")
    if revision:
        raise InputError(f"model.revision is for Hub models, and {folder} is a folder. Remove it.")
    files = {file: hash_file(folder / file) for file in _stamps(folder, patterns)}
    return Pin(name=name, files=files, patterns=patterns)


def moved(path: Path, anchor_then: Path, anchor_now: Path) -> Path:
    """Where `path` is now, if it has moved along with a folder near it."""
    if anchor_then == anchor_now or (step[0] if (step := split_step(str(path))) else path).exists():
        return path
    for then, now in zip([anchor_then, *anchor_then.parents], [anchor_now, *anchor_now.parents], strict=False):
        if path.is_relative_to(then):
            return now / path.relative_to(then)
    return path


def local_input(name: str, model: Path, origin: Origin | None) -> Path:
    """Where the base or the codec that the files in `model` name lies now. It may have moved along with them."""
    if origin and origin.folder:
        return moved(Path(name), Path(origin.folder), model)
    path = name if Path(model, name).exists() else (origin and origin.path_to_base) or name
    return Path(os.path.normpath(model / path))


def stands_for_its_model(folder: Path) -> bool:
    """Whether a folder is a run, whichever of its records were lost and whatever was left in it."""
    if any(folder.glob("seals/step-*.json")):
        return True
    return (folder / "plan.json").exists() and not (folder / "config.json").exists()


def replaced_model(name: str, earlier: ModelPin | None) -> Path | None:
    """Where the model that `earlier` took from the run `name` lies, if that run has been extended since."""
    run, pin = Path(name.removesuffix("/model")), earlier and (earlier.adapter or earlier.weights)
    if not (pin and Path(pin.name).is_relative_to(run)):
        return None
    place = _where_kept(Path(pin.name), pin.files)
    return place if place in _earlier_models(run) else None


def _earlier_models(run: Path) -> list[Path]:
    return sorted(run.glob("quarantine/*/model*"))


def _where_kept(folder: Path, files: Mapping[str, str]) -> Path:
    """`folder`, unless it is a run's model/ and an extension has set the one with those hashes aside."""

    def holds_them(place: Path) -> bool:
        return place.is_dir() and all((place / n).is_file() and hash_file(place / n) == files[n] for n in files)

    earlier = _earlier_models(folder.parent) if folder.name == "model" else []
    return next(filter(holds_them, [folder, *earlier]), folder) if earlier else folder


def _model_folder(name: str) -> str:
    """A finished run stands for its model."""
    folder = Path(name)
    if not folder.is_absolute() or not stands_for_its_model(folder):
        return name
    if not (folder / "model").is_dir():
        raise InputError(
            f"model: the run {folder} has no model yet. Finish it with `sealrun train`.\n"
            f"To use a checkpoint as the model, give {folder}@last, {folder}@best or {folder}@STEP."
        )
    return str(folder / "model")


def _matches(name: str, patterns: list[str]) -> bool:
    return any(Path("/", name).match(f"/{pattern}") for pattern in patterns)


def format_of(weights: Pin) -> str | None:
    """How the files are quantised. Of a Hub model that is not cached yet, only loading can tell."""
    with suppress(InputError), weights.model_copy(update={"allow_download": False}).opened(["config.json"]) as folder:
        return stored_format(read_json(folder / "config.json"))
    return None


def _require_weights(pin: Pin, quantization: str | None) -> None:
    require_quantization(pin.name, format_of(pin), quantization)
    if pin.commit:
        _refuse_hub_adapter(pin.name, pin.commit)
        return
    if "config.json" not in pin.files:
        raise InputError(f"model: {pin.name} has no config.json. Give the folder that save_pretrained wrote.")
    if not any(name.endswith(".safetensors") for name in pin.files):
        raise InputError(f"model: {pin.name} has no .safetensors weights. Save the model again with save_pretrained.")


def _refuse_hub_adapter(name: str, commit: str) -> None:
    """transformers would load one by fetching its base, which nothing pins."""
    try:
        files = hub.list_files(name, commit, kind="model", allow_download=False)
    except InputError:
        return  # nothing is known of it yet, and planning needs no network for a commit
    if _ADAPTER_CONFIG in files and "config.json" not in files:
        raise InputError(f"model: {name} is an adapter. Fetch it with `hf download --local-dir`, and name that folder.")


def _stamps(folder: Path, patterns: list[str]) -> dict[str, tuple[int, int]]:
    paths = {path for pattern in patterns for path in folder.glob(pattern)}
    return {
        path.relative_to(folder).as_posix(): (path.stat().st_size, path.stat().st_mtime_ns)
        for path in sorted(paths)
        if path.is_file() and path.name not in _NOT_OF_THE_MODEL and not path.name.startswith(".")
    }
