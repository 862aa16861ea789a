"""What the fork server imports."""

import importlib

for name in (
    "sealrun.cli.app",
    "sealrun.operations.training",
    "sealrun.training.stepper",
    "sealrun.training.sharding",
    "sealrun.training.objectives.sft",
    "sealrun.training.objectives.grpo",
    "sealrun.training.objectives.pretrain",
    "sealrun.integrations.callback",
    "sealrun.integrations.engine",
    "sealrun.training.objectives.speech",
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.tokenization_auto",
):
    importlib.import_module(name)
