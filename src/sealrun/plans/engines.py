"""What a recipe's engine needs, and what `runtime.engine: trl` can run, known without importing either."""

from sealrun.errors import InputError, needs_extra
from sealrun.plans import environment
from sealrun.plans.methods.table import spec_of
from sealrun.plans.recipe import Recipe

TESTED = {"trl": "1.20", "transformers": "5.27", "accelerate": "1.16", "peft": "0.22"}
"""The engine overrides private methods of these, which any release may change without an error."""


def require_engine(recipe: Recipe) -> None:
    if recipe.training.optim == "adamw_8bit":
        _require_packages("quantization", 'training.optim "adamw_8bit"', "bitsandbytes")
    if recipe.runtime.engine != "trl":
        return
    if lacking := _lacking(recipe):
        raise InputError(
            f'runtime.engine is "trl", which cannot run {"; ".join(lacking)}.\n'
            'Change that, or set runtime.engine to "sealrun".'
        )
    _require_packages("trl", 'runtime.engine "trl"', *TESTED, "datasets")
    if unmet := environment.unmet_versions(TESTED):
        raise InputError(
            f'runtime.engine "trl" was tested only with {", ".join(unmet)}.\n'
            'In a clone of Sealrun, run: pip install ".[trl]"  Or set runtime.engine to "sealrun".'
        )


def _require_packages(extra: str, purpose: str, *names: str) -> None:
    with needs_extra(extra, purpose):
        for name in names:
            if environment.installed_version(name) == "not installed":
                raise ModuleNotFoundError(name=name)


def _lacking(recipe: Recipe) -> list[str]:
    runtime, targets = recipe.runtime, recipe.lora.target_modules if recipe.lora else []
    asked = {
        f"method {recipe.method}": spec_of(recipe).trl_executor is None,
        "training.parameter_groups": recipe.training.parameter_groups,
        "training.router_aux_loss_coef": recipe.training.router_aux_loss_coef,
        "training.fp16 (its trainers skip the rows of an update that overflows)": recipe.training.fp16,
        "training.top_p, top_k or min_p (its loss takes no account of them)": (
            recipe.training.top_p < 1 or recipe.training.top_k or recipe.training.min_p
        ),
        "lm_head in lora.target_modules": "lm_head" in targets,
        "runtime.compile true": runtime.compile is True,
        "decentralized": recipe.decentralized,
        f"runtime.parallelism {runtime.parallelism}": runtime.parallelism != "data",
        f"runtime.gradient_dtype {runtime.gradient_dtype}": runtime.gradient_dtype != "float32",
    }
    return [feature for feature, wanted in asked.items() if wanted]
