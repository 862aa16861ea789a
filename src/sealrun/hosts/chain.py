"""The drill's stand-in for training: a hash chain, whose end depends on every step and on their order."""

import time
from pathlib import Path

from sealrun.plans.environment import source_hash
from sealrun.runs.interfaces import Choices, Update
from sealrun.storage import Json, hash_value, read_json, write_json


def chain_environment() -> dict[str, str]:
    return {"sealrun_source": source_hash()}


def chain_plan(steps: int, token: str = "") -> Json:
    definition = {"method": "drill", "steps": steps, "token": token}
    return {
        "format": 1,
        "plan_id": hash_value(definition),
        "definition": definition,
        "total_updates": steps,
        "stages": [{"name": "drill", "updates": steps}],
        "environment": chain_environment(),
    }


class Chain:
    def __init__(self, seconds_per_step: float = 0.0, rank: int = 0) -> None:
        self.choices = Choices()
        self.execution: Json = {}
        self.state = hash_value("drill")
        self._seconds, self._rank = seconds_per_step, rank

    def advance(self, step: int) -> Update:
        time.sleep(self._seconds)
        self.state = hash_value([self.state, step])
        return Update(logs={"metrics.jsonl": [{"step": step, "state": self.state}]})

    def save(self, folder: Path) -> None:
        write_json(folder / f"state-{self._rank}.json", {"format": 1, "state": self.state})

    def load(self, folder: Path) -> None:
        self.state = read_json(folder / "state-0.json", newest_format=1)["state"]

    def finish(self, model_folder: Path | None, best: Path | None) -> Json:
        return {"state": self.state}
