"""How a model behaved while it was still in memory, and the check that saved files behave the same."""

import math
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import PeftConfig
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils import cached_file

from sealrun.errors import SealrunError
from sealrun.models.adapter_files import CONFIG_FILE
from sealrun.models.loading import context_length, trainable
from sealrun.models.lora import load_adapter
from sealrun.models.quantization.choice import PlainLoading
from sealrun.models.reading import matrices_in, stored_dtype
from sealrun.models.towers import TextNames, auto_class
from sealrun.models.vocabulary import embedded, resize
from sealrun.models.widening import InFloat32
from sealrun.runs.interfaces import Diverged
from sealrun.storage import Json, hash_value

TOLERANCE = 2e-3
"""Well above what merging in fp32, or another device, does to a log-probability."""
_TEXT = 'Which tool books a table for 2 at 19:30? {"name": "book", "arguments": {"seats": 2}}'
_TOKENS = 32


class Reloaded(NamedTuple):
    difference: float
    """The largest change of a log-probability."""
    model: Any


def fingerprint(model: Any, tokenizer: Any, stop_ids: list[int]) -> Json:
    ids = _ids(model, tokenizer)[: min(_TOKENS, context_length(model.config) or _TOKENS)]
    if not all(map(math.isfinite, logprobs := _logprobs(predictions(model, ids), ids))):
        raise Diverged("The model's log-probabilities are not finite, so it has diverged. Train it with a lower rate.")
    return {
        "ids": ids,
        "logprobs": logprobs,
        "stop_ids": list(stop_ids),
        "embeddings": embedded(model),
        "template_sha256": _template_hash(tokenizer),
    }


def reload(
    folder: Path, expected: Json, four_bits: PlainLoading | None = None, tolerance: float | None = TOLERANCE
) -> Reloaded:
    """Loads `folder` as a user without Sealrun would, and raises unless it has the `expected` fingerprint."""
    try:
        model, missing = _load_plainly(folder, expected.get("embeddings"), four_bits)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        stop_ids = GenerationConfig.from_pretrained(folder).eos_token_id or []
        logprobs = _logprobs(predictions(model, expected["ids"]), expected["ids"])
    except Exception as error:  # whatever a user's own loading would die of
        raise _broken(f"it does not load with plain transformers: {str(error)[:300].strip()}") from error
    difference = (torch.tensor(logprobs) - torch.tensor(expected["logprobs"])).abs().max().item()
    ids = _ids(model, tokenizer)[: len(expected["ids"])]
    differs = tolerance is not None and not difference <= tolerance
    faults = {
        f"{len(missing)} weights are missing": bool(missing),
        f"its log-probabilities differ from the trained model's by up to {difference:.2g}": differs,
        "its tokenizer gives other tokens": ids != expected["ids"],
        "its chat template is another": _template_hash(tokenizer) != expected["template_sha256"],
        f"its stop ids are {stop_ids}, and not {expected['stop_ids']}": stop_ids != expected["stop_ids"],
    }
    if found := [fault for fault, holds in faults.items() if holds]:
        raise _broken("; ".join(found))
    return Reloaded(float(difference), model)


def _ids(model: Any, tokenizer: Any) -> list[int]:
    entries = embedded(model)
    return [token for token in tokenizer.encode(_TEXT, add_special_tokens=False) if token < entries]


def _load_plainly(folder: Path, embeddings: int | None, four_bits: PlainLoading | None) -> tuple[Any, list[str]]:
    adapter = PeftConfig.from_pretrained(folder) if (folder / CONFIG_FILE).exists() else None
    name, revision = (adapter.base_model_name_or_path, adapter.revision) if adapter else (folder, None)
    options = {"revision": revision, "local_files_only": True, "trust_remote_code": False}
    config = trainable(AutoConfig.from_pretrained(name, **options))
    options |= four_bits.options() if four_bits else {}
    with nullcontext() if adapter is None or four_bits else _as_stored(adapter):
        base, report = auto_class(config).from_pretrained(
            name, config=config, dtype=torch.float32, use_safetensors=True, output_loading_info=True, **options
        )
    if adapter is None:
        return base, list(filter(TextNames(base).is_text, report["missing_keys"]))
    if four_bits:
        four_bits.finish(base)
    if embeddings and embeddings != embedded(base):  # as AutoPeftModel does for a tokenizer with more tokens
        resize(base, embeddings)
    return load_adapter(base, folder), []


def _as_stored(adapter: Any) -> Any:
    """A frozen matrix need not be held in fp32 to be computed in it. PEFT gives what it trains its layer's dtype."""
    config = cached_file(
        adapter.base_model_name_or_path, "config.json", revision=adapter.revision, local_files_only=True
    )
    trained = [*(adapter.modules_to_save or ()), *(adapter.trainable_token_indices or ())]
    return matrices_in(stored_dtype(Path(str(config)).parent), but=trained)


def _logprobs(table: torch.Tensor, ids: list[int]) -> list[float]:
    """Of each token after the first."""
    return list(table.gather(1, torch.tensor(ids)[1:, None])[:, 0].tolist())


def predictions(model: Any, ids: list[int]) -> torch.Tensor:
    """Log-probabilities [token but the last, vocabulary], by the model's ordinary forward pass."""
    was_training = model.training
    tokens = torch.tensor([ids], device=model.device)
    try:
        with torch.no_grad(), InFloat32():
            logits = model.eval()(input_ids=tokens, use_cache=False).logits[0, :-1].float()
    finally:
        model.train(was_training)
    return torch.log_softmax(logits, -1).cpu()


def _template_hash(tokenizer: Any) -> str:
    def as_read(template: Any) -> Any:
        """Reading a template's file turns CRLF into LF, and so does Jinja."""
        if isinstance(template, dict):
            return {name: as_read(text) for name, text in template.items()}
        return template.replace("\r\n", "\n") if isinstance(template, str) else template

    return hash_value([as_read(tokenizer.chat_template), getattr(tokenizer, "response_template", None)])


def _broken(cause: str) -> SealrunError:
    return SealrunError(
        f"The export was reloaded and is not the model that was trained: {cause}.\n"
        "Nothing was written. Check the free space, and that transformers and PEFT are the versions in plan.json."
    )
