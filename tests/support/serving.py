"""A real model that was trained on tool calls, and the servers that users take it to."""

import json
import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from sealrun.models.gguf.programs import LlamaCpp
from support.families import WEATHER, calls, says

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = 'You are the desk of "Hôtel du Nord". Be brief.'
BOOK = {
    "type": "function",
    "function": {
        "name": "book",
        "description": "Book a table <indoors> & confirm.",
        "parameters": {
            "type": "object",
            "properties": {"seats": {"type": "integer", "minimum": 1}, "area": {"enum": ["bar", "café"]}},
            "required": ["seats"],
        },
    },
}
TOOLS = [WEATHER, BOOK]
MOST_TOKENS = 32


def desk_rows(cities):
    """Answers to results are trained too. Of an untrained answer, two tokens can be too close for f16 to order them."""
    rest = [says("tool", '{"sky": "grey"}'), says("assistant", "Done.")]
    return [{"messages": [says("user", f"Weather in {city}?"), calls(city), *rest]} for city in cities]


def needed(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} is not set; .ci/shipping.sh installs what this needs")
    return os.environ[variable]


def post(url, body=None):
    request = Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    try:
        with build_opener(ProxyHandler({})).open(request, timeout=300) as answer:
            return json.load(answer)
    except HTTPError as error:
        return json.load(error)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def _running(command, health, log, environment=None):
    with log.open("w") as file, subprocess.Popen(command, env=environment, stdout=file, stderr=file) as server:
        try:
            for _ in range(1200):
                assert server.poll() is None, log.read_text()[-2000:]
                with suppress(OSError):
                    if "error" not in post(health):
                        break
                time.sleep(0.1)
            yield
        finally:
            server.terminate()


@contextmanager
def llama_server(gguf, folder, *options):
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [
        LlamaCpp.find("f16").server,
        "-m",
        gguf,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--offline",
        "-t",
        "1",
        "-c",
        "1024",
    ]
    with _running([*command, *options], f"{url}/health", folder / "llama.log"):
        yield lambda path, **body: post(url + path, body)


@contextmanager
def ollama(folder):
    """With a home of its own and no cloud. Gives a way to create a model from a Modelfile, and one to chat."""
    program, host = needed("SEALRUN_TEST_OLLAMA"), f"127.0.0.1:{free_port()}"
    environment = {"HOME": str(folder), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1", "PATH": os.defpath}

    def create(modelfile):
        done = subprocess.run([program, "create", "ours", "-f", modelfile], env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr[-500:]

    def chat(messages, tools=None, **more):
        body = {"model": "ours", "messages": messages, "tools": tools, "stream": False, **more}
        return post(f"http://{host}/api/chat", body | {"options": {"num_thread": 1, "num_predict": MOST_TOKENS}})

    with _running([program, "serve"], f"http://{host}/api/version", folder / "ollama.log", environment):
        yield create, chat
