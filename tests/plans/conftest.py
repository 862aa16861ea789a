import json

import pytest

from sealrun.errors import InputError
from sealrun.operations.planning import plan


class Project:
    """A folder with rows and a model's files. Planning hashes a model and never loads it, so any bytes do."""

    BASE = "model: ./model\ndataset: train.jsonl\noutput_dir: run\n"

    def __init__(self, folder):
        self.folder = folder
        for name in ("config.json", "tokenizer.json", "model.safetensors"):
            self.write(f"model/{name}", "{}")
        self.rows("train.jsonl", 10)

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def rows(self, name, count, start=0):
        rows = ({"prompt": f"Question {n}", "completion": str(n)} for n in range(start, start + count))
        return self.write(name, "".join(json.dumps(row) + "\n" for row in rows))

    def plan(self, more="", *overrides, **options):
        """Plans the base recipe with `more` lines of YAML."""
        return plan(self.write("recipe.yaml", self.BASE + more), overrides, **options)

    def refusal(self, more="", *overrides):
        with pytest.raises(InputError) as caught:
            self.plan(more, *overrides)
        return str(caught.value)


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"):
        monkeypatch.delenv(name, raising=False)
    return Project(tmp_path / "project")
