"""Runs the tutorial's own commands, with the real model, in an environment that cannot see the checkout."""

import csv
import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from support.steppers import wait_for

ROOT = Path(__file__).parents[2]


def repository(folder):
    shutil.copytree(ROOT / "src", folder / "src")
    for name in (".gitignore", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    commit = "git init -q && git add -A && git -c user.name=test -c user.email=test@localhost commit -qm test"
    subprocess.run(commit, shell=True, cwd=folder, check=True)
    return f"git+{folder.as_uri()}"


def wheel(folder):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, ROOT], check=True)
    return str(next(folder.glob("*.whl")))


def environment(folder):
    """It borrows this one's libraries and their commands, all but Sealrun, since installing torch takes minutes."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    libraries = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "sealrun" not in path.name and path.name != "__pycache__":
            (libraries / path.name).symlink_to(path)
    for name in ("pip", "transformers"):
        script = Path(sysconfig.get_path("scripts"), name).read_text().partition("\n")[2]
        (folder / "bin" / name).write_text(f"#!{folder}/bin/python\n{script}")
        (folder / "bin" / name).chmod(0o755)
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return variables | {"PATH": f"{folder}/bin:{os.defpath}", "no_proxy": "127.0.0.1"}


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


@pytest.mark.slow
@pytest.mark.parametrize("source", [wheel, repository])
def test_the_tutorial_goes_from_a_csv_file_to_a_served_model(tmp_path, source):
    address, work, printed = source(tmp_path / "source"), tmp_path / "work", []
    work.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shell = {"cwd": work, "env": environment(tmp_path / "venv"), "text": True}
    with ExitStack() as servers:
        for block in MarkdownIt().parse((ROOT / "docs/tutorial.md").read_text()):
            text = block.content.replace("SOURCE", address).replace("8000", str(port))
            if block.info == "python":
                (work / "tickets.py").write_text(text)
            elif block.info == "sh" and text.startswith("transformers serve"):
                server = servers.enter_context(subprocess.Popen(["bash", "-c", f"exec {text}"], **shell))
                servers.callback(server.kill)
                wait_for(lambda: is_listening(port) or server.poll() is not None, 300, 0.5)  # noqa: B023
            elif block.info == "sh":
                printed.append(subprocess.check_output(["bash", "-ec", text], **shell))
            elif block.type == "fence":
                assert text in printed[-1]
    home = subprocess.check_output(["python", "-c", "import sealrun; print(sealrun.__file__)"], **shell)
    assert home.startswith(str(tmp_path)) and "<svg" in (work / "report.html").read_text()
    assert json.loads(printed[-1])["choices"][0]["message"]["content"] == "shipping"
    with (work / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        scores = [float(row["score"]) for row in csv.DictReader(file)]
    assert len(scores) == 30 and sum(scores) >= 24
