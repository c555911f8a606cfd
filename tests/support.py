"""Small builders that several test files share."""

import contextlib
import csv
import hashlib
import http.server
import json
import os
import pathlib
import re
import shutil
import struct
import subprocess
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np

from capo_jax import storage
from capo_jax.data import packing
from capo_jax.data.packing import ResponseGroup
from capo_jax.methods.experiment import Experiment
from capo_jax.methods.inputs import Inputs, Library
from capo_jax.models.adapters import Policy
from capo_jax.models.sources import Source
from capo_jax.models.weights import load_weights
from capo_jax.training import meshes
from capo_jax.training.inference import Runner

VOCABULARY = 433  # A prime, as awkward to shard as GPT-Neo's.

TUTORIAL = pathlib.Path(__file__).parents[1] / "docs/tutorial.ipynb"
LEAN = os.path.join(os.path.dirname(__file__), "lean/smoke.py")
SMALL = {
    "data.max_items": 16,
    "data.annotators": "Ann1,Ann2",
    "lora.rank": 4,
    "sft.epochs": 4,
    "train.checkpoint_every": 3,
    "eval.max_items": 6,
    "wandb.mode": "disabled",
}


def flags(settings):
    return [f"--config.{key}={value}" for key, value in settings.items()]


def experiment(config, given=None):
    """`given` is a corpus in the place of the config's."""
    return Experiment(Inputs(config, Library(given=given)))


def redone(before, after):
    """The titles of the steps that only the second experiment has."""
    return {step.title for step in after.steps if step.name not in {each.name for each in before.steps}}


def run_arguments(model, **settings):
    return ["run", "--config", LEAN, *flags({**SMALL, "model.name": model, **settings})]


SWEEP = """
import capo_jax
def get_config():
    return capo_jax.load_config({lean!r}, {settings})
def get_sweep():
    return {cells}
"""


def sweep_file(folder, model, cells, **settings):
    small = SMALL | {"data.annotators": ["Ann1", "Ann2"], "model.name": str(model), **settings}
    (folder / "mine.py").write_text(SWEEP.format(lean=LEAN, settings=small, cells=cells))
    return str(folder / "mine.py")


def start(*arguments, env=None, **options):
    command = [sys.executable, "-m", "capo_jax", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | (env or {}), **(pipes | options))


def finish(process, status=0, timeout=900):
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == status, stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def capo(*arguments, status=0, **options):
    return finish(start(*arguments, **options), status)


def wait_until(condition, *processes, timeout=600, pause=0.005):
    deadline = time.monotonic() + timeout
    while not condition():
        for process in processes:
            assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(pause)


def exists(folder, pattern):
    def found():
        with contextlib.suppress(FileNotFoundError):  # A folder can be renamed under the search.
            return any(folder.glob(pattern))

    return found


@contextlib.contextmanager
def serving(handler):
    """The URL of a server on loopback."""
    quiet = type("Quiet", (handler,), {"log_message": lambda *_: None})
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), quiet) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def hub(folders, home, branches=None, gated=()):
    """The environment for a stand-in for the hub. `folders` are by "owner/name", or by "owner/name@commit"."""
    branches = branches or {"main": "a" * 40}

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked = re.fullmatch("/(.+)/resolve/([^/]+)/(.+)", self.path)
            name, revision, file = asked.groups() if asked else ("", "", "")
            commit = branches.get(revision, revision)
            folder = folders.get(f"{name}@{commit}") or folders.get(name)
            if name in gated and self.headers["Authorization"] != "Bearer hf_member":
                status, fault = 401, "GatedRepo"
            elif asked and not folder:
                status, fault = 404, "RevisionNotFound" if any(name in key for key in folders) else "RepoNotFound"
            else:
                status, fault = (200, "") if asked and (folder / file).is_file() else (404, "EntryNotFound")
            content = b"" if fault else (folder / file).read_bytes()
            self.send_response(status)
            headers = {"X-Error-Code": fault, "X-Repo-Commit": folder and commit, "Content-Length": str(len(content))}
            for header, value in (headers | {"ETag": hashlib.sha256(content).hexdigest()}).items():
                if value:
                    self.send_header(header, value)
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with serving(Hub) as url:
        yield {"HF_ENDPOINT": url, "HF_HOME": str(home)}


def load(name, rank=4, mesh=None, **options):
    """(policy, base weights, mesh)"""
    source, mesh = Source(str(name)), mesh or meshes.make_mesh(devices=jax.devices()[:1])
    model = source.build(**options)
    return Policy(model, rank, 2.0 * rank), load_weights(source, model, model.dtype, mesh), mesh


def runner(name, row_length=64, **options):
    policy, base, mesh = load(name)
    return Runner(policy, base, {}, mesh, row_length, **options)


def random_adapters(policy, base, count=1, seed=0):
    """Unlike fresh ones, these change the model, so every gradient is other than zero."""
    rng = np.random.default_rng(seed)
    if not policy.rank:
        return {"params": jax.tree.map(lambda w: np.asarray(w, np.float32)[None], base)}
    shapes = jax.tree.map(lambda w: w.value, policy.declare(count), is_leaf=lambda w: hasattr(w, "names"))
    return jax.tree.map(lambda w: rng.normal(0, 0.05, w.shape).astype(np.float32), shapes)


def random_groups(count, seed=0, responses=3, longest=12):
    """Each has one target, and shares a start of its prompt and of its responses with the others."""
    rng = np.random.default_rng(seed)

    def ids(at_most):
        return tuple(rng.integers(1, VOCABULARY, rng.integers(1, at_most)).tolist())

    return [
        ResponseGroup(
            (5, 6, 7, *ids(longest)),
            tuple((9, int(rng.integers(10, 12)), *ids(longest), 0) for _ in range(responses)),
            (tuple(range(1, responses)),),
            tuple(rng.normal(-50, 5, responses).tolist()),
        )
        for _ in range(count)
    ]


def packed(groups, row_length, max_contrasts=2):
    rows = packing.assign(groups, row_length)
    return [packing.lay_out([groups[i] for i in row], row_length, max_contrasts) for row in rows]


def simulated(devices):
    """The environment for so many CPU devices.

    On few cores XLA has one thread for each device, and a collective blocks its thread. Devices that begin independent
    collectives in different orders then wait for each other for ever, unless there are threads to spare.
    """
    return {"JAX_NUM_CPU_DEVICES": str(devices)} | ({"PJRT_NPROC": str(4 * devices)} if devices > 1 else {})


def relative_error(actual, expected):
    """The worst over arrays of |actual - expected| / |expected|. It is NaN if any value is."""
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    pairs = [(np.asarray(a, np.float64), np.asarray(e, np.float64)) for a, e in pairs]
    return np.max([0.0 if np.array_equal(a, e) else np.linalg.norm(a - e) / np.linalg.norm(e) for a, e in pairs])


def as_device(tree):
    return jax.tree.map(jnp.asarray, tree)


def in_browser(page, scratch):
    """The page's DOM after headless Chromium has loaded it and run whatever it would run."""
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert browser, "this test needs Chromium on the PATH"
    quiet = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    quiet += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
    sandbox = ["--no-sandbox"] if os.geteuid() == 0 else []
    command = [
        browser,
        "--headless",
        *quiet,
        *sandbox,
        f"--user-data-dir={scratch}/profile",
        "--dump-dom",
        page.as_uri(),
    ]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=180).stdout


def run_tutorial(python, folder):
    """In a Jupyter kernel of `python`, whose directory is `folder`. Returns its cells, and all that it displayed."""
    import nbclient
    import nbformat
    from jupyter_client import AsyncKernelManager

    displayed, manager = [], AsyncKernelManager(transport="ipc", ip=str(folder / "kernel"))
    manager.kernel_spec.argv[0] = str(python)

    class Client(nbclient.NotebookClient):
        def process_message(self, message, *rest):
            displayed.append(message["content"].get("data", {}).get("text/plain", ""))
            return super().process_message(message, *rest)

    client = Client(nbformat.read(TUTORIAL, 4), km=manager, resources={"metadata": {"path": str(folder)}})
    return client.execute(cleanup_kc=True).cells, displayed


def wandb_runs(folder):
    """What the real client wrote offline under `folder`, read from its log of protobuf records."""
    from wandb.proto import wandb_internal_pb2

    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    runs = []
    for path in sorted(folder.glob("wandb/offline-*/*.wandb")):
        records = [wandb_internal_pb2.Record.FromString(content) for content in _leveldb_records(path.read_bytes())]
        about = next(record.run for record in records if record.HasField("run"))
        run = {"id": about.run_id, "group": about.run_group, "config": values(about.config.update)}
        run["resumes"] = bool(about.resume)
        run["history"] = [values(record.history.item) for record in records if record.HasField("history")]
        run["summary"] = values(item for record in records for item in record.summary.update)
        run["axes"] = {record.metric.glob_name: record.metric.step_metric for record in records}
        runs.append(run)
    return runs


def _leveldb_records(content):
    """After a 7-byte file header: blocks of 32 KiB, of pieces that each have a checksum, a length and a kind."""
    at, pending = 7, b""
    while at + 7 <= len(content):
        if -at % 32768 in range(1, 7):
            at += -at % 32768
            continue
        _, length, kind = struct.unpack_from("<IHB", content, at)
        pending, at = pending + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # A whole record, or the last piece of one.
            yield pending
            pending = b""


def read_table(path):
    """As text, by the standard library alone."""
    with open(path, newline="") as file:
        rows = list(csv.DictReader(file))
    return [{key: storage.from_sheet_text(row[key]) for key in row if key != "format_version"} for row in rows]
