"""Enough of the Hugging Face Hub, on loopback, to be pushed to."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN, SIGNATURE = "hf_notARealToken", "notARealSignature"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.partition("?")[0].removeprefix("/api/models/")
        if name == "/api/whoami-v2":
            return self.reply(200, {"name": "me"})
        if not (repo := self.server.repos.get(name)):
            return self.reply(404, {"error": "Repository not found"})
        files = [{"rfilename": file} for file in repo["files"]]
        return self.reply(200, {"id": name, "private": repo["private"], "sha": self.head(repo), "siblings": files})

    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply(401, {"error": "Invalid credentials"})
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            if (name := f"{asked['organization']}/{asked['name']}") in hub.repos:
                return self.reply(409, {"error": "You already created this model repo"})
            hub.repos[name] = repository(private=asked.get("private") or asked.get("visibility") == "private")
            return self.reply(200, {"url": f"{hub.url}/{name}"})
        if "/preupload/" in self.path:
            return self.reply(200, {"files": [_mode(file["path"]) for file in json.loads(body)["files"]]})
        if self.path.endswith(".git/info/lfs/objects/batch"):
            return self.reply(200, {"objects": list(map(self.to_upload, json.loads(body)["objects"]))})
        if "/commit/" in self.path:
            return self.commit(self.path.removeprefix("/api/models/").partition("/commit/")[0], body)
        return self.reply(200, {})

    def to_upload(self, asked):
        """The Hub asks only for what it lacks, and gives a signed address of its store."""
        upload = {"href": f"{self.server.url}/store/{asked['oid']}?signature={SIGNATURE}"}
        return asked if asked["oid"] in self.server.large_files else asked | {"actions": {"upload": upload}}

    def do_PUT(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.server.store_refuses:
            return self.reply(403, {"error": "Request has expired"})
        self.server.large_files[hashlib.sha256(body).hexdigest()] = body
        self.server.uploads += 1
        return self.reply(200, {})

    def commit(self, name, body):
        if self.server.is_full:
            return self.reply(403, {"error": "Private repository storage limit reached"})
        repo = self.server.repos[name]
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                repo["files"][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "lfsFile":
                repo["files"][line["value"]["path"]] = self.server.large_files[line["value"]["oid"]]
            elif line["key"] == "deletedFile":
                del repo["files"][line["value"]["path"]]
        repo["commits"] += 1
        url = f"{self.server.url}/{name}/commit/{self.head(repo)}"
        return self.reply(200, {"commitUrl": url, "commitOid": self.head(repo)})

    def head(self, repo):
        return f"{repo['commits']:040}"

    def reply(self, status, answer):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


def _mode(path):
    mode = "lfs" if path.endswith((".safetensors", ".gguf")) else "regular"
    return {"path": path, "uploadMode": mode, "shouldIgnore": False}


def repository(*files, private):
    return {"private": private, "files": dict.fromkeys([".gitattributes", *files], b""), "commits": 0}


@contextmanager
def hub_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url, server.repos, server.is_full = f"http://127.0.0.1:{server.server_port}", {}, False
        server.large_files, server.uploads, server.store_refuses = {}, 0, False
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
