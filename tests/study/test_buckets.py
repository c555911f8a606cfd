"""Work directories on gs://, against a storage emulator on loopback."""

import os
import re
import signal
import socket
import subprocess
import sys

import fsspec
import pytest
import requests
from etils import epath

from capo_jax import storage
from capo_jax.training.tracking import Tracker
from tests import support

# As for a role that has rights on objects alone, it refuses to describe or create a bucket. As Google does, it gives
# the generation of a download, which TensorStore needs.
EMULATOR = """
import socketserver, sys
from gcp_storage_emulator import server
from gcp_storage_emulator.handlers import buckets, objects

def refuse(request, response, *_, **__):
    response.status = 403
    response.json({"error": {"code": 403, "message": "It does not have storage.buckets.get access."}})

def download(request, response, storage, plain=objects.download):
    plain(request, response, storage)
    if response.status < 300:
        about = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
        response["x-goog-generation"] = about["generation"]

changed = {buckets.get: refuse, buckets.insert: refuse, objects.download: download}
objects.download = download
for _, handlers in server.HANDLERS:
    handlers.update({verb: changed.get(own, own) for verb, own in handlers.items()})
socketserver.TCPServer.request_queue_size = 256
server.create_server("127.0.0.1", int(sys.argv[1]), in_memory=True, default_bucket="lab").run()
"""


@pytest.fixture
def bucket(tmp_path):
    """(environment, a function that lists the objects, URL). In that environment nothing asks a metadata server."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    env = dict.fromkeys(["STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"], url)
    env |= dict.fromkeys(["FSSPEC_GCS_TOKEN", "FSSPEC_GS_TOKEN"], "anon")
    env |= {"TENSORSTORE_GCS_BACKEND": "gcs", "GOOGLE_AUTH_TOKEN_FOR_TESTING": "dummy"}
    env |= {"NO_GCE_CHECK": "true", "GCSFS_NO_TELEMETRY": "1", "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"}

    def names():
        try:
            return [item["name"] for item in requests.get(f"{url}/storage/v1/b/lab/o").json().get("items", [])]
        except requests.ConnectionError:
            return None

    with subprocess.Popen(
        [sys.executable, "-c", EMULATOR, str(port)], cwd=tmp_path, stderr=subprocess.DEVNULL
    ) as emulator:
        try:
            support.wait_until(lambda: names() is not None, emulator, pause=0.1)
            yield env, names, url
        finally:
            emulator.kill()


@pytest.mark.full
def test_a_killed_run_resumes_in_an_empty_bucket_with_the_local_runs_results(bucket, tmp_path):
    (env, names, url), arguments = bucket, ["run", "--config=smoke", "--config.train.checkpoint_every=40"]
    Tracker(epath.Path(tmp_path / "notebook"), "offline", {}).close()  # Its W&B service outlives the kill.
    assert "WANDB_SERVICE" in os.environ
    process = support.start(*arguments, "--workdir=gs://lab/run", env=env)
    support.wait_until(lambda: any("step-40/commit_success" in name for name in names()), process, pause=0.1)
    process.kill()
    support.finish(process, -signal.SIGKILL)
    assert "run/results.csv" not in names()

    resumed = support.capo(*arguments, "--workdir=gs://lab/run", env=env).stderr
    assert re.search(r"^sft.*, resumed at \d+", resumed, re.M)
    support.capo(*arguments, "--workdir", tmp_path / "run")
    stored = requests.get(f"{url}/download/storage/v1/b/lab/o/run%2Fresults.csv?alt=media").content
    assert stored == (tmp_path / "run/results.csv").read_bytes()
    assert any(name.endswith(".wandb") for name in names())


def test_an_offline_wandb_run_is_kept_in_the_bucket_and_asks_to_be_resumed(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "is_remote", lambda path: "/bucket" in str(path))
    monkeypatch.setattr(storage, "_bucket", lambda path: (fsspec.filesystem("file", auto_mkdir=True), str(path)))
    monkeypatch.setattr(storage, "copy", lambda source, target: storage.write_bytes(target, source.read_bytes()))
    tracker = Tracker(epath.Path(tmp_path / "bucket"), "offline", {}, project="p")
    tracker.curve("sft", "key", [{"step": 1, "loss": 2.0}])
    tracker.close()
    (run,) = support.wandb_runs(tmp_path / "bucket")
    assert run["resumes"] and run["history"][0]["sft/loss"] == 2.0
