"""The part of the Hugging Face hub's HTTP API that uploads and downloads use, on this machine."""

import base64
import hashlib
import json
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

TOKEN = "hf_mock"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.private, self.large, self.downloads = {}, set(), {}, []


class Handler(BaseHTTPRequestHandler):
    def answer(self, content=b"", status=200, **headers):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        match = re.fullmatch(r"/api/models/(.+)/tree/\w+|/(.+)/resolve/\w+/(.+)", path)
        if not match or (files := hub.repositories.get(match[1] or match[2])) is None:
            return self.answer(status=404, X_Error_Code="RepoNotFound")
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        if match[1]:
            return self.answer([{"type": "file", "path": n, "size": len(c), "oid": commit} for n, c in files.items()])
        if match[3] not in files:
            return self.answer(status=404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        hub.downloads += [match[3]] * (self.command == "GET")
        self.answer(files[match[3]], ETag=f'"{hashlib.sha256(files[match[3]]).hexdigest()}"', X_Repo_Commit=commit)

    do_HEAD = do_GET

    def do_PUT(self):
        self.server.large[self.path.rpartition("/")[2]] = self.rfile.read(int(self.headers["Content-Length"]))
        self.answer()

    def do_POST(self):
        hub, path = self.server, self.path.partition("?")[0]
        body, *lines = map(json.loads, self.rfile.read(int(self.headers["Content-Length"])).splitlines())
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer({"error": "Invalid credentials"}, 401)
        if path == "/api/repos/create":
            name = f"{body['organization']}/{body['name']}"
            exists = name in hub.repositories
            hub.repositories.setdefault(name, {})
            hub.private |= (
                {name} if not exists and (body.get("private") or body.get("visibility") == "private") else set()
            )
            return self.answer({"url": f"{hub.url}/{name}"}, 409 if exists else 200)
        if path == "/api/validate-yaml":
            return self.answer({})
        if "/preupload/" in path:
            modes = {each["path"]: "lfs" if each["path"].endswith(".gguf") else "regular" for each in body["files"]}
            return self.answer(
                {"files": [{"path": n, "uploadMode": m, "shouldIgnore": False} for n, m in modes.items()]}
            )
        if path.endswith("/info/lfs/objects/batch"):
            objects = [each | {"actions": {"upload": {"href": f"{hub.url}/{each['oid']}"}}} for each in body["objects"]]
            return self.answer({"transfer": "basic", "objects": objects})
        name = re.fullmatch(r"/api/models/(.+)/commit/main", path)[1]
        for line in lines:
            file = line["value"]
            content = hub.large[file["oid"]] if line["key"] == "lfsFile" else base64.b64decode(file["content"])
            hub.repositories[name][file["path"]] = content
        self.answer({"commitUrl": f"{hub.url}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40})

    def log_message(self, *ignored):
        pass


@contextmanager
def running():
    with Hub() as hub:
        Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.shutdown()
