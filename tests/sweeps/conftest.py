import json
import shutil

import pytest
from support.sweeps import finished_sweep

from sealrun.cli.app import main
from sealrun.sweeps.frozen import open_sweep


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in this process, and gives its JSON, or else all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.execvp", lambda *_: pytest.fail("the command would replace this process"))

    def run(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main(["sweep", *map(str, arguments)])
        out, err = capsys.readouterr()
        assert exit.value.code == status, out + err
        return json.loads(out) if "--json" in arguments else out + err

    return run


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    return finished_sweep(tmp_path_factory.mktemp("original"))


@pytest.fixture
def sweep(original, tmp_path):
    """A finished sweep to tamper with. It is a copy, so every test also shows that a sweep can move."""
    return open_sweep(shutil.copytree(original.root, tmp_path / "copy"))
