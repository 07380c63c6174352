"""A small Hub on loopback, and a process in which the real `huggingface_hub` client talks to it and to nothing else.

The client reads its endpoint once, at import. So tests marked `@on_hub` run in a process of their own, which is
pointed at this server before it imports anything.
"""

import atexit
import base64
import collections
import concurrent.futures
import dataclasses
import functools
import hashlib
import inspect
import json
import multiprocessing
import os
import re
import runpy
import shutil
import socket
import tempfile
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

TOKEN, READ_ONLY_TOKEN = "hf_loopback_write", "hf_loopback_read"
USER = "user"
REPO = r"(?P<name>[^/]+/[^/]+)"


class Refusal(Exception):
    def __init__(self, status, message, code=""):
        self.answer = (status, {"error": message}, {"X-Error-Code": code, "X-Error-Message": message})


@dataclasses.dataclass
class Fault:
    path: str
    action: int | str
    """A status, "drop" to hang up before reading the request, or "lose" to carry it out and hang up."""
    times: float


class Repo:
    def __init__(self, private=False):
        self.private, self.trees, self.refs, self.log = private, {}, {}, []
        self.commit("main", {".gitattributes": b"*.safetensors filter=lfs\n"})
        self.log.clear()

    def commit(self, ref, files):
        sha = self.refs[ref] = hashlib.sha1(os.urandom(16)).hexdigest()
        self.trees[sha] = files
        self.log.append(ref)
        return sha

    def sha(self, revision):
        if (sha := self.refs.get(revision, revision)) not in self.trees:
            raise Refusal(404, "Revision not found", "RevisionNotFound")
        return sha

    def files(self, revision="main"):
        return self.trees[self.sha(revision)]


def git_hash(content):
    return hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()


def object_id(path, content):
    return hashlib.sha256(content).hexdigest() if path.endswith(".safetensors") else git_hash(content)


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()

    def reset(self):
        self.repos, self.blobs, self.faults, self.requests = {}, {}, [], []

    def fail(self, path, action, times=float("inf")):
        self.faults.append(Fault(path, action, times))

    def put(self, name, files):
        """Commits to main, as another client would."""
        repo = self.repos.setdefault(name, Repo())
        repo.commit("main", repo.files() | files)

    def card(self, name, revision="main"):
        return self.repos[name].files(revision)["README.md"].decode()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def repo(self, name, write=False):
        repo = self.server.repos.get(name)
        if repo is None or (repo.private and self.token not in (TOKEN, READ_ONLY_TOKEN)):
            raise Refusal(404 if self.token else 401, "Repository not found", "RepoNotFound")
        if write:
            self.authorize(may_read_only="create_pr" in self.path)
        return repo

    def authorize(self, may_read_only=False):
        if self.token not in (TOKEN, READ_ONLY_TOKEN):
            raise Refusal(401, "Invalid credentials in Authorization header")
        if self.token != TOKEN and not may_read_only:
            raise Refusal(403, "You have read access but not the required permissions")

    def create(self):
        self.authorize()
        asked = json.loads(self.body)
        name = f"{asked['organization'] or USER}/{asked['name']}"
        status = 409 if name in self.server.repos else 200
        self.server.repos.setdefault(name, Repo(asked.get("visibility") == "private"))
        return status, {"url": f"{self.server.url}/{name}"}

    def info(self, name, revision):
        repo = self.repo(name)
        sha = repo.sha(revision or "main")
        siblings = [{"rfilename": path} for path in repo.files(sha)]
        return 200, {"id": name, "sha": sha, "private": repo.private, "siblings": siblings}

    def tree(self, name, revision, folder):
        files = {path: data for path, data in self.repo(name).files(revision).items() if path.startswith(folder or "")}
        if not files:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        return 200, [{"type": "file", "path": p, "size": len(data), "oid": git_hash(data)} for p, data in files.items()]

    def resolve(self, name, revision, path):
        repo = self.repo(name)
        if path not in repo.files(revision):
            return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": repo.sha(revision)}
        content = repo.files(revision)[path]
        return 200, content, {"X-Repo-Commit": repo.sha(revision), "ETag": f'"{object_id(path, content)}"'}

    def branch(self, name, branch):
        repo = self.repo(name, write=True)
        status = 409 if branch in repo.refs else 200
        repo.refs.setdefault(branch, repo.refs["main"])
        return status, {}

    def validate(self):
        return 200, {}

    def preupload(self, name, revision):
        held = self.repo(name, write=True).files(revision)
        return 200, {
            "files": [
                {
                    "path": path,
                    "uploadMode": "lfs" if path.endswith(".safetensors") else "regular",
                    "shouldIgnore": False,
                    "oid": object_id(path, held[path]) if path in held else None,
                }
                for path in (file["path"] for file in json.loads(self.body)["files"])
            ]
        }

    def batch(self, name):
        self.repo(name)
        objects = json.loads(self.body)["objects"]
        for entry in objects:
            if entry["oid"] not in self.server.blobs:
                entry["actions"] = {"upload": {"href": f"{self.server.url}/storage/{entry['oid']}"}}
        return 200, {"transfer": "basic", "objects": objects}

    def store(self, oid):
        if hashlib.sha256(self.body).hexdigest() != oid:
            raise Refusal(400, "The content does not match its hash")
        self.server.blobs[oid] = self.body
        return 200, {}

    def commit(self, name, revision):
        repo = self.repo(name, write=True)
        files = dict(repo.files(revision))
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "header" and value.get("parentCommit", repo.sha(revision)) != repo.sha(revision):
                raise Refusal(412, "A commit has happened since")
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self.server.blobs[value["oid"]]
            elif kind == "deletedFile":
                del files[value["path"]]
        number = 1 + sum(ref.startswith("refs/pr/") for ref in repo.refs)
        sha = repo.commit(f"refs/pr/{number}" if "create_pr" in self.path else revision, files)
        url = f"{self.server.url}/{name}"
        return 200, {
            "commitUrl": f"{url}/commit/{sha}",
            "commitOid": sha,
            "pullRequestUrl": f"{url}/discussions/{number}",
        }

    ROUTES = (
        ("/api/repos/create", create),
        ("/api/validate-yaml", validate),
        (f"/api/models/{REPO}(?:/revision/(?P<revision>.+))?", info),
        (f"/api/models/{REPO}/tree/(?P<revision>[^/]+)(?:/(?P<folder>.+))?", tree),
        (f"/api/models/{REPO}/branch/(?P<branch>.+)", branch),
        (f"/api/models/{REPO}/preupload/(?P<revision>.+)", preupload),
        (f"/api/models/{REPO}/commit/(?P<revision>.+)", commit),
        (rf"/{REPO}\.git/info/lfs/objects/batch", batch),
        (f"/{REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)", resolve),
        ("/storage/(?P<oid>.+)", store),
    )

    def answer(self, path):
        for pattern, route in self.ROUTES:
            if match := re.fullmatch(pattern, path):
                try:
                    return route(self, **{key: part and unquote(part) for key, part in match.groupdict().items()})
                except Refusal as refusal:
                    return refusal.answer
        return 404, {}

    def serve(self):
        path, length = urlsplit(self.path).path, int(self.headers.get("Content-Length", 0))
        self.server.requests.append(path)
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        fault = next((fault for fault in self.server.faults if fault.times > 0 and fault.path in path), None)
        action = fault and fault.action
        if fault:
            fault.times -= 1
        self.body = self.rfile.read(length // 2 if action == "drop" else length)
        if callable(action):
            action()
        if isinstance(action, int):
            status, content, *headers = action, b"<html>An error page</html>"
        elif action != "drop":
            status, content, *headers = self.answer(path)
        if action in ("drop", "lose"):
            self.connection.shutdown(socket.SHUT_RDWR)
            return
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for key, value in collections.ChainMap({"Content-Length": len(content)}, *headers).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = serve


@functools.cache
def _start(home):
    hub = Hub()
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_"))]:
        del os.environ[name]
    os.environ.update(HF_ENDPOINT=hub.url, HF_HOME=home, no_proxy="127.0.0.1", NO_PROXY="127.0.0.1")
    os.environ.update(HF_HUB_DISABLE_XET="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    from huggingface_hub import HfApi

    assert HfApi().endpoint == hub.url, "huggingface_hub was imported too early"
    return hub


def _run(home, file, name, folder, arguments):
    hub = _start(home)
    hub.reset()
    shutil.rmtree(Path(home, "hub"), ignore_errors=True)
    os.environ["HF_TOKEN"] = TOKEN
    os.chdir(folder)
    try:
        _load(file)[name].body(hub, folder, **arguments)
    except BaseException:
        return traceback.format_exc()


_load = functools.cache(runpy.run_path)


@functools.cache
def _client():
    home = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")), home


def on_hub(body):
    """Makes a test of `body(hub, tmp_path, ...)`. It starts with an empty Hub and cache, logged in, in `tmp_path`."""

    def test(tmp_path, **arguments):
        pool, home = _client()
        failure = pool.submit(_run, home, inspect.getfile(body), body.__name__, tmp_path, arguments).result()
        if failure:
            raise AssertionError(failure)

    test.__signature__ = inspect.Signature(list(inspect.signature(body).parameters.values())[1:])
    test.body = body
    return test
