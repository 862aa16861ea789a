import json

import pytest

from sealrun.data.dataset import open_dataset
from sealrun.data.settings import DataSettings
from sealrun.data.shapes import TARGETS
from sealrun.errors import InputError


@pytest.fixture
def load(tmp_path):
    """Writes records (as JSON Lines), text or bytes to a file, and opens it."""

    def load(content, name="train.jsonl", shape=TARGETS, **settings):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        if isinstance(settings.get("tools"), list | dict):
            (tmp_path / "tools.json").write_text(json.dumps(settings["tools"]))
            settings["tools"] = str(tmp_path / "tools.json")
        return open_dataset(str(tmp_path / name), DataSettings(**settings), shape)

    return load


@pytest.fixture
def refusal(load):
    def refusal(*arguments, **settings):
        with pytest.raises(InputError) as caught:
            load(*arguments, **settings)
        return str(caught.value)

    return refusal
