"""A loopback server with the parts of the Hugging Face Hub's API that upload and download a model repository."""

import base64
import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import HfFileSystem, constants

_LFS_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")


@dataclass
class Repository:
    files: dict
    private: bool = False

    @property
    def commit(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()


@dataclass
class MockHub:
    """`requests` has the method, the path and the body of everything that the client sent."""

    endpoint: str = ""
    repositories: dict = field(default_factory=dict)
    requests: list = field(default_factory=list)
    lfs_objects: dict = field(default_factory=dict)
    failing_path: str = ""

    def add_repository(self, repo_id, files, private=False):
        self.repositories[repo_id] = Repository(dict(files), private)

    def handle_request(self, method, path, headers, body):
        """Return the status, the content and the headers of the response."""
        self.requests.append((method, path, body))
        if self.failing_path and self.failing_path in path:
            return 401, {"error": "Invalid credentials"}, {}
        if path == "/api/validate-yaml":
            return 200, {"errors": [], "warnings": []}, {}
        if path == "/api/repos/create":
            return self._create_repository(json.loads(body))
        if path.startswith("/lfs/"):
            self.lfs_objects[path.removeprefix("/lfs/")] = body
            return 200, {}, {}
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+?)(?:\.git)?(?:/([^/]+)(?:/[^/]+(?:/(.+))?)?)?", path)
        if not match or match[1] not in self.repositories:
            return 404, {"error": "Repository not found"}, {"X-Error-Code": "RepoNotFound"}
        repo_id, action, file_name = match.groups()
        if action == "resolve":
            return _serve_file(self.repositories[repo_id], file_name, headers.get("Range"))
        return 200, self._run_action(repo_id, action, body), {}

    def _create_repository(self, values):
        repo_id = f"{values['organization']}/{values['name']}"
        if repo_id in self.repositories:
            return 409, {"error": "You already created this model repo"}, {}
        is_private = values.get("private") is True or values.get("visibility") == "private"
        self.add_repository(repo_id, {".gitattributes": b"*.safetensors filter=lfs\n"}, is_private)
        return 200, {"url": f"{self.endpoint}/{repo_id}"}, {}

    def _run_action(self, repo_id, action, body):
        repository = self.repositories[repo_id]
        if action == "preupload":
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = {path: "lfs" if path.endswith(_LFS_SUFFIXES) else "regular" for path in paths}
            return {"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]}
        if action == "info":  # Git LFS's batch API
            objects = json.loads(body)["objects"]
            for entry in objects:
                entry["actions"] = {"upload": {"href": f"{self.endpoint}/lfs/{entry['oid']}"}}
            return {"transfer": "basic", "objects": objects}
        if action == "commit":
            for operation in map(json.loads, body.splitlines()):
                self._apply_operation(repository.files, operation["key"], operation["value"])
            url = f"{self.endpoint}/{repo_id}/commit/{repository.commit}"
            return {"commitUrl": url, "commitOid": repository.commit}
        sizes = {name: len(content) for name, content in repository.files.items()}
        if action in ("tree", "paths-info"):
            return [{"type": "file", "path": name, "size": size, "oid": "0" * 40} for name, size in sizes.items()]
        siblings = [{"rfilename": name, "size": size} for name, size in sizes.items()]
        return {"id": repo_id, "sha": repository.commit, "private": repository.private, "siblings": siblings}

    def _apply_operation(self, files, key, value):
        if key == "file":
            files[value["path"]] = base64.b64decode(value["content"])
        elif key == "lfsFile":
            files[value["path"]] = self.lfs_objects[value["oid"]]
        elif key == "deletedFile":
            del files[value["path"]]


def _serve_file(repository, file_name, byte_range):
    headers = {"X-Repo-Commit": repository.commit}
    if file_name not in repository.files:
        return 404, {"error": "Entry not found"}, {**headers, "X-Error-Code": "EntryNotFound"}
    content = repository.files[file_name]
    headers["ETag"] = f'"{hashlib.sha256(content).hexdigest()}"'
    if byte_range is None:
        return 200, content, headers
    start, end = byte_range.removeprefix("bytes=").split("-")
    return 206, content[int(start) : int(end or len(content)) + 1], headers


class _Handler(BaseHTTPRequestHandler):
    def send_reply(self):
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        path = unquote(urlsplit(self.path).path)
        status, content, headers = self.server.hub.handle_request(self.command, path, self.headers, body)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(content))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = send_reply

    def log_message(self, *_):
        pass


@contextmanager
def serve_hub(monkeypatch, cache_directory):
    """Yield a `MockHub` that huggingface_hub uses with an empty cache. No other host name can be resolved."""
    resolve_address = socket.getaddrinfo

    def resolve_loopback_only(host, *arguments, **keywords):
        assert host == "127.0.0.1", f"The test tried to reach {host}."
        return resolve_address(host, *arguments, **keywords)

    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        hub = server.hub = MockHub(f"http://127.0.0.1:{server.server_port}")
        url_template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.endpoint)
        monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache_directory))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.endpoint)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # it keeps its first endpoint
        monkeypatch.setenv("HF_TOKEN", "mock-token")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        HfFileSystem.clear_instance_cache()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()
            HfFileSystem.clear_instance_cache()
