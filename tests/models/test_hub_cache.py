"""Models in the hub's cache, as its client lays it out, with no network."""

import hashlib
import json

import pytest

from capo_jax import storage
from capo_jax.errors import CapoError
from capo_jax.models.sources import Source
from capo_jax.workdir import migration

XET_NAME = "c" * 64


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """A function that puts a file of some/model into the cache, and returns its blob."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model = tmp_path / "models--some--model"
    storage.write_text(model / "refs/main", "a" * 40)
    (snapshot := model / "snapshots" / ("a" * 40)).mkdir(parents=True)

    def put(name, content):
        storage.write_bytes(blob := model / "blobs" / hashlib.sha256(content).hexdigest(), content)
        (snapshot / name).symlink_to(f"../../blobs/{blob.name}")
        return blob

    return put


def test_shards_are_found_though_nothing_says_that_the_whole_file_is_absent(cached):
    with pytest.raises(CapoError, match=r"Cannot download model\.safetensors of some/model"):
        _ = Source("some/model").weight_files
    cached(
        "model.safetensors.index.json",
        json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}).encode(),
    )
    cached("1.safetensors", b"1")
    with pytest.raises(CapoError, match=r"Cannot download 2\.safetensors"):
        _ = Source("some/model").weight_files
    cached("2.safetensors", b"2")
    assert [path.read_bytes() for path in Source("some/model").weight_files] == [b"1", b"2"]
    Source("some/model").check_access()


def test_a_xet_blob_has_the_fingerprint_of_its_content_and_an_early_runs_own_is_still_known(cached, tmp_path):
    storage.write_bytes(tmp_path / "folder/model.safetensors", b"weights")
    storage.write_bytes(shared := tmp_path / "blobs/cc" / XET_NAME, b"weights")
    (blob := cached("model.safetensors", b"weights")).unlink()
    blob.symlink_to(shared)
    source = Source("some/model")
    assert source.fingerprint == Source(str(tmp_path / "folder")).fingerprint
    stored = source.fingerprint, storage.digest([XET_NAME]), "other"
    assert [migration.has_weights(source, each) for each in stored] == [True, True, False]
