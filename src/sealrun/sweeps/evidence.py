"""What two runs must share before their results can be set side by side."""

import re

from sealrun.plans.difference import flatten
from sealrun.plans.plan import Plan
from sealrun.storage import Json, hash_value

_DATA = re.compile(r"(stages\.\d+\.|evaluation\.)?dataset|data_sha256")


def kind_of(key: str) -> str:
    if _DATA.fullmatch(key):
        return "data"
    return "environment" if key.startswith("environment") else "settings"


def facts(plan: Plan) -> Json:
    """What defines a run but for its seed, under the recipe's keys. Inputs stand as hashes, never as paths."""
    recipe, definition = plan.recipe, plan.definition
    kept = {key: value for key, value in definition.items() if key not in {"seed", "engine", "stages", "model"}}
    kept["details"] = plan.details.model_dump(mode="json", exclude={"new_order"})  # that follows from the model
    kept["runtime"] = recipe.runtime.model_dump(include={"engine", "gradient_dtype"})
    kept["training"] = recipe.training.model_dump(
        exclude={"per_device_train_batch_size", "gradient_accumulation_steps"}
    )
    kept["training"] |= definition["training"]
    kept["model"] = {"config": plan.model.config or {}, "name": hash_value(plan.model.identity | {"config": None})}
    if recipe.stages is None:
        kept["dataset"] = plan.stages[0].sha256
    else:
        kept["stages"] = [
            stage.model_dump(include={"name", "epochs", "max_steps"}) | {"dataset": planned.sha256}
            for stage, planned in zip(recipe.stages, plan.stages, strict=True)
        ]
    found = {key.removesuffix("_sha256"): value for key, value in flatten(kept).items() if value != {}}
    for key, stage in zip(recipe.datasets, definition["stages"], strict=False):  # a mixture's weights and policies
        found |= {name: value for name, value in flatten(stage.get("dataset", {}), key).items() if value != {}}
    found |= {f"environment.{name}": version for name, version in plan.environment.items()}
    return found | {"data_sha256": data_hash(plan), "environment_sha256": hash_value(plan.environment)}


def data_hash(plan: Plan) -> str:
    return hash_value([pin and pin.sha256 for pin in (*plan.stages, plan.evaluation)])


def input_hashes(plan: Plan) -> dict[str, str]:
    """The hash of each file that a plan reads, and the commit of each model from the Hub."""
    found = plan.data_files
    for pin in plan.model.pins:
        found |= {f"{pin.name}/{file}": digest for file, digest in pin.files.items()}
        found |= {f"{pin.name}@{plan.recipe.model.revision or 'main'}": pin.commit} if pin.commit else {}
    return found
