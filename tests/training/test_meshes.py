"""The same numbers on any mesh. JAX fixes its device count at start, so a child process computes them."""

import json
import os
import subprocess
import sys

import pytest

from capo_jax.errors import CapoError
from capo_jax.training.meshes import mesh_shape
from tests import support

MESHES = [(8, 1, 1), (1, 8, 1), (1, 2, 4), (2, 2, 2)]


def on_eight_devices(model, rank, meshes):
    command = [sys.executable, "-m", "tests.training.mesh_probe", str(model), str(rank), json.dumps(meshes)]
    done = subprocess.run(command, env=os.environ | support.simulated(8), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return zip(meshes, json.loads(done.stdout), strict=True)


@pytest.mark.parametrize(
    ("kind", "rank", "meshes"),
    [
        ("llama", 0, [(2, 2, 2)]),
        *(
            pytest.param(kind, rank, MESHES, marks=pytest.mark.full)
            for kind in ("llama", "llama_odd", "gpt_neo", "gpt_neox", "qwen2", "qwen3", "gemma3")
            for rank in (0, 4)
        ),
    ],
)
def test_a_mesh_gives_the_numbers_of_one_device_and_splits_the_state(kind, rank, meshes, tiny_model):
    for (_, fsdp, tensor), found in on_eight_devices(tiny_model(kind), rank, meshes):
        assert max(found["loss"], found["gradients"], found["scores"]) < 1e-4
        assert found["same_text"]
        # A layer's matrix is split over both axes, and a LoRA factor over one of them.
        assert found["weight_shards"] == fsdp * tensor
        assert found["state_shards"] == [max(fsdp, tensor) if rank else fsdp * tensor] * 3


@pytest.mark.parametrize(
    ("devices", "slices", "given", "expected"),
    [(8, 1, {}, (1, 8, 1)), (32, 2, {}, (2, 16, 1)), (8, 1, {"tensor": 4}, (1, 2, 4)), (8, 1, {"fsdp": 2}, (4, 2, 1))],
)
def test_the_default_mesh_splits_within_a_slice_and_copies_across(devices, slices, given, expected):
    assert mesh_shape(devices, slices, **given) == expected


def test_a_mesh_that_does_not_suit_the_devices_is_refused_with_those_that_do():
    with pytest.raises(CapoError, match=r"mesh.tensor=3 does not suit 8 device.*\(1, 8, 1\), \(2, 4, 1\)"):
        mesh_shape(8, tensor=3)
