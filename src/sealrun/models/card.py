"""The model card. It holds no path and no row, since cards get published."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM

from sealrun.models.loading import is_mxfp4
from sealrun.models.quantization.choice import PlainLoading
from sealrun.models.towers import auto_class
from sealrun.plans.difference import flatten
from sealrun.plans.methods.table import spec_of
from sealrun.plans.origin import Origin
from sealrun.plans.plan import Plan

_LOAD_WHOLE = """from transformers import {loader}, AutoTokenizer

model = {loader}.from_pretrained(folder)
tokenizer = AutoTokenizer.from_pretrained(folder)"""
_LOAD_ADAPTER = """from peft import {loader}
from transformers import AutoTokenizer, GenerationConfig{imports}

model = {loader}.from_pretrained(folder{options})
tokenizer = AutoTokenizer.from_pretrained(folder)
# PEFT would keep the base's stop tokens and sampling settings.
{owner}.generation_config = GenerationConfig.from_pretrained(folder)"""


def loading_code(config: Any, four_bits: PlainLoading | None, *, adapter: bool) -> str:
    """`config` is that of the model, or of the adapter's base."""
    if not adapter:
        return _LOAD_WHOLE.format(loader=auto_class(config).__name__)
    causal, packed = auto_class(config) is AutoModelForCausalLM, is_mxfp4(config)
    code = _LOAD_ADAPTER.format(
        loader="AutoPeftModelForCausalLM" if causal else "AutoPeftModel",
        owner="model" if causal else "model.get_base_model()",
        imports=", Mxfp4Config" if packed else "",
        options=", quantization_config=Mxfp4Config(dequantize=True)" if packed else "",
    )
    return four_bits.code(code) if four_bits else code


def model_card(
    plan: Plan, origin: Origin, code: str, *, adapter: bool, gguf: str | None = None, modelfile: str | None = None
) -> str:
    base = plan.model.weights
    header = [f"library_name: {'peft' if adapter else 'transformers'}", f"tags: [sealrun, {plan.recipe.method}]"]
    if base and base.commit:
        header.append(f"base_model: {json.dumps(base.name)}")
        start = f"{base.name} at commit {base.commit}"
    else:
        start = f"the local model {json.dumps(Path(base.name).name)}" if base else "fresh weights"
    facts = {
        "plan_id": plan.plan_id,
        "weights_sha256": origin.weights_sha256,
        "updates": plan.total_updates,
        **{f"plan_id up to update {earlier.step}": earlier.plan_id for earlier in plan.extends},
        **({"model.quantization": plan.model.quantization} if plan.model.quantization else {}),
        **flatten({key: value for key, value in plan.definition.items() if key not in {"model", "details"}}),
        **flatten(origin.model_dump(include={"lineage"}) if plan.lineage else {}),
        **flatten({"environment": plan.environment}),
    }
    prompts = [name for name in ("tools", "system") if getattr(origin.prompts, name)]
    usage = spec_of(plan.recipe).usage or (
        f"```python\n{code}\n```\n\n"
        "Use the tokenizer, chat template and stop tokens in this folder: they are the ones that it was trained with.\n"
        "It decodes greedily. For vLLM to do so, add `--override-generation-config '{\"temperature\": 0}'`."
    )
    lines = [
        *["---", *header, "---", ""],
        f"# {'LoRA adapter' if adapter else 'Model'} {plan.plan_id[:12]}",
        "",
        f"Trained with Sealrun ({plan.recipe.method}) from {start}. The terms of the base and of the data apply.",
        *["", "## Use", "", usage],
        *[f"Give it the `{name}` that `sealrun.json` holds under `prompts`." for name in prompts],
        *(["", f"With llama.cpp: `llama-server -m {gguf}`."] if gguf else []),
        *([f"With Ollama: `ollama create NAME -f {modelfile}`, which holds the system prompt."] if modelfile else []),
        *["", "## What made it", "", "```"],
        *[f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in facts.items()],
        "```",
    ]
    return "\n".join(lines) + "\n"
