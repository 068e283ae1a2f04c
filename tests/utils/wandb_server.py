"""A stand-in for W&B on loopback: just enough for the real client."""

import gzip
import http.server
import json
import threading
from collections import defaultdict


class Server(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = {}  # id -> what the client said about the run
        self.files = defaultdict(dict)  # (id, file) -> line number -> line
        self.ends = defaultdict(dict)  # id -> how the client said that it ended
        self.artifacts, self.uploads, self.unknown = [], [], []
        self.gone = False
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def vanish(self):
        if not self.gone:
            self.gone = True
            self.shutdown()
            self.server_close()

    def lines(self, run, name="wandb-history.jsonl"):
        return [json.loads(line) for _, line in sorted(self.files[run, name].items())]

    def answer(self, query, variables):
        project = {"id": "p", "name": "project", "entity": {"id": "e", "name": "someone"}}
        if "upsertBucket" in query:
            name = variables.get("name") or variables["id"]
            run = self.runs.setdefault(name, {})
            run |= {key: value for key, value in variables.items() if value is not None}
            bucket = {
                "id": name,
                "name": name,
                "displayName": run.get("displayName"),
                "project": project,
            }
            return {"upsertBucket": {"bucket": bucket, "inserted": True}}
        if "RunResumeStatus" in query:
            return {"model": {**project, "bucket": self._resumed(variables["name"])}}
        if "createArtifact(" in query:
            self.artifacts.append(variables["input"])
            artifact = {
                "id": "a",
                "state": "COMMITTED",
                "artifactSequence": {"latestArtifact": None},
            }
            return {"createArtifact": {"artifact": artifact}}
        if "query ArtifactType" in query:
            return {"project": None}
        if "createRunFiles" in query:
            files = [
                {"name": name, "uploadUrl": f"{self.url}/upload/{name}"}
                for name in variables["files"]
            ]
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}
        if "viewer" in query:
            return {
                "viewer": {
                    "id": "u",
                    "entity": "someone",
                    "username": "someone",
                    "flags": "{}",
                    "teams": {"edges": []},
                }
            }
        self.unknown.append(query)
        return {}

    def _resumed(self, name):
        if name not in self.runs:
            return None
        history = self.lines(name)
        return {
            **{"id": name, "name": name, "config": self.runs[name].get("config", "{}"), "tags": []},
            **{"historyLineCount": len(history), "eventsLineCount": 0, "logLineCount": 0},
            "historyTail": json.dumps([json.dumps(line) for line in history[-1:]]),
            "summaryMetrics": json.dumps(history[-1] if history else {}),
            "eventsTail": "[]",
            "wandbConfig": '{"t": 1}',
        }


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        request, reply = json.loads(self._body()), {}
        if self.path.endswith("file_stream"):
            end = {key: request[key] for key in ("preempting", "exitcode") if key in request}
            self.server.ends[self.path.split("/")[-2]] |= end
            for name, chunk in request.get("files", {}).items():
                lines = dict(enumerate(chunk["content"], chunk["offset"]))
                self.server.files[self.path.split("/")[-2], name] |= lines
        elif "query" in request:
            reply = {"data": self.server.answer(request["query"], request.get("variables") or {})}
        self._reply(reply)

    def do_PUT(self):
        self.server.uploads.append(self._body())
        self._reply({})

    def _body(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        return body if body.startswith(b"{") or self.command == "PUT" else b"{}"

    def _reply(self, content):
        body = json.dumps(content).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
