"""A stand-in for W&B's server on loopback, for the real client: GraphQL, the file stream and uploads."""

import collections
import contextlib
import dataclasses
import gzip
import http.server
import json
import re
import threading

import yaml

from tests import support


@dataclasses.dataclass
class Run:
    about: dict = dataclasses.field(default_factory=dict)
    lines: dict = dataclasses.field(default_factory=lambda: collections.defaultdict(list))
    files: dict = dataclasses.field(default_factory=dict)
    exit_codes: list = dataclasses.field(default_factory=list)
    is_preempting: bool = False

    @property
    def history(self):
        return list(map(json.loads, self.lines["wandb-history.jsonl"]))

    @property
    def summary(self):
        return json.loads((self.lines["wandb-summary.json"] or ["{}"])[-1])

    def table(self, name):
        stored = json.loads(self.files[self.summary[name]["path"]])
        return [dict(zip(stored["columns"], row, strict=True)) for row in stored["data"]]


class Server:
    """Each GraphQL operation is a method. As documented, a run that is marked and then fails is queued again."""

    def __init__(self):
        self.runs, self.url, self.sweep, self.queue, self.given = {}, "", "", [], {}

    def Viewer(self, _):
        return {"viewer": {"id": "u", "entity": "lab", "username": "lab", "flags": "{}", "teams": {"edges": []}}}

    GetViewer = GetDefaultEntity = Viewer

    def UpsertBucket(self, given):
        name = given.get("name") or given["id"]
        run = self.runs.setdefault(name, Run())
        run.about |= {key: value for key, value in given.items() if value is not None}
        project = {"id": "p", "name": run.about["project"], "entity": {"id": "e", "name": "lab"}}
        return {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}}}

    def RunResumeStatus(self, given):
        if not (run := self.runs.get(given["name"])):
            return {"model": {"id": "p", "name": given["project"], "bucket": None}}
        history = run.lines["wandb-history.jsonl"]
        bucket = {"id": given["name"], "name": given["name"], "config": run.about.get("config", "{}")}
        bucket |= {"summaryMetrics": json.dumps(run.summary), "wandbConfig": '{"t": 1}'}
        bucket |= {"historyLineCount": len(history), "historyTail": json.dumps(history[-1:])}
        bucket |= {"eventsLineCount": 0, "logLineCount": 0, "eventsTail": "[]", "tags": []}
        return {"model": {"id": "p", "name": given["project"], "bucket": bucket}}

    def CreateRunFiles(self, given):
        files = [{"name": name, "uploadUrl": f"{self.url}/upload/{given['run']}/{name}"} for name in given["files"]]
        return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}

    def ArtifactType(self, _):
        return {"project": {"artifact": None}}

    def CreateArtifact(self, _):
        """A table is also an artifact. This says that its content is known, so the client sends no second copy."""
        return {"createArtifact": {"artifact": {"id": "a", "state": "COMMITTED", "artifactSequence": {}}}}

    def UpsertSweep(self, given):
        self.sweep = given["config"]
        self.queue = [(f"run{cell}", cell) for cell in yaml.safe_load(self.sweep)["parameters"]["cell"]["values"]]
        project = {"id": "p", "name": given["projectName"], "entity": {"id": "e", "name": "lab"}}
        return {"upsertSweep": {"sweep": {"name": "grid", "project": project}, "configValidationWarnings": []}}

    def SweepWithRuns(self, _):
        return {"project": {"sweep": {"id": "s", "name": "grid", "config": self.sweep, "runs": {"edges": []}}}}

    def CreateAgent(self, _):
        return {"createAgent": {"agent": {"id": "agent"}}}

    def Heartbeat(self, given):
        commands = [] if json.loads(given["runState"]) else [{"type": "exit"}]
        if commands and self.queue:
            name, self.given[name] = self.queue[0][0], self.queue.pop(0)[1]
            commands = [{"type": "run", "run_id": name, "program": "", "args": {"cell": {"value": self.given[name]}}}]
        return {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(commands)}}

    def stream(self, name, sent):
        run = self.runs[name]
        for file, part in (sent.get("files") or {}).items():
            run.lines[file][part["offset"] :] = part["content"]
        run.is_preempting |= bool(sent.get("preempting"))
        if sent.get("complete"):
            run.exit_codes.append(sent["exitcode"])
            if run.is_preempting and sent["exitcode"] and name in self.given:
                self.queue.insert(0, (name, self.given[name]))
            run.is_preempting = False
        return {}

    def answer(self, path, content):
        if upload := re.fullmatch(r"/upload/(\w+)/(.+)", path):
            self.runs[upload[1]].files[upload[2]] = content
        elif stream := re.fullmatch(r"/files/.+/(\w+)/file_stream", path):
            return self.stream(stream[1], json.loads(content))
        elif path == "/graphql":
            asked = json.loads(content)
            operation = re.search(r"(?:query|mutation) (\w+)", asked["query"])[1]
            return {"data": getattr(self, operation, lambda _: {})(asked.get("variables"))}
        return {}


@contextlib.contextmanager
def serving():
    server, lock = Server(), threading.Lock()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            content = self.rfile.read(int(self.headers["Content-Length"] or 0))
            content = gzip.decompress(content) if self.headers["Content-Encoding"] == "gzip" else content
            with lock:
                answer = json.dumps(server.answer(self.path, content)).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

        do_PUT = do_POST

    with support.serving(Handler) as server.url:
        yield server
