"""A Hugging Face hub on loopback, for the real clients: repositories with commits, and failures on request."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


class Hub:
    def __init__(self):
        self.commits = {}
        self.heads = {}
        self.requests = []
        self.failures = []
        """The statuses of the next requests."""
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _handler(self))
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, repository, files):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit], self.heads[repository] = files, commit
        return commit

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def answer(self, path, form):
        """The status, headers and body."""
        self.requests.append(path)
        if self.failures:
            return self.failures.pop(0), {}, b""
        route = r"(?:/api/models|/api/datasets|/datasets)?/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?"
        match = re.fullmatch(route, path)
        if not match or match[1] not in self.heads:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        repository, action, revision, name = match.groups()
        commit = self.heads[repository] if revision in (None, "main") else revision
        if commit not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = self.commits[commit]
        etags = {file: hashlib.sha1(data).hexdigest() for file, data in files.items()}
        entries = [{"type": "file", "path": file, "size": len(files[file]), "oid": etags[file]} for file in files]
        if action == "resolve" and name in files:
            return 200, {"X-Repo-Commit": commit, "ETag": etags[name]}, files[name]
        if action in ("resolve", "tree") and name:
            return 404, {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"}, b""
        if action == "paths-info":
            entries = [entry for entry in entries if entry["path"] in form["paths"]]
        info = {"id": repository, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
        return 200, {}, json.dumps(entries if action in ("tree", "paths-info") else info).encode()


def _handler(hub):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
            status, headers, body = hub.answer(unquote(urlsplit(self.path).path), form)
            self.send_response(status)
            for key, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(key, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    return Handler
