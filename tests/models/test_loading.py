import http.server
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

from capo_jax.errors import CapoError
from capo_jax.models.sources import Source
from capo_jax.models.tokenizer import load_tokenizer
from tests import support


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("llama"), tmp_path / "model")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_parameters": {"rope_type": "yarn"}}, "RoPE type 'yarn' is not supported"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "has no 'factor'"),
        ({"attention_bias": True}, "attention_bias=True is not supported"),
        ({"model_type": "mamba"}, "model_type 'mamba'"),
        ({"intermediate_size": 64}, r"has shape \(32, 48\), but config.json implies \(32, 64\)"),
        ({"num_hidden_layers": 3}, "lack tensors: layers.2"),
        ({"num_hidden_layers": 1}, "have spare tensors: layers.1"),
    ],
)
def test_a_config_that_would_give_other_logits_is_refused(folder, change, message):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(CapoError, match=message):
        support.load(folder)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("gpt_neox", {"rope_parameters": {"partial_rotary_factor": 0.2}}, "even number of each head's features, not 3"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 2}, "no sliding window is in use"),
        ("qwen2", {"layer_types": ["full_attention", "chunked_attention"]}, "layer_types must give"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping=30.0 is not supported"),
        ("qwen3", {"rope_scaling": {"type": "yarn"}}, "RoPE type 'yarn' is not supported"),
    ],
)
def test_other_families_refuse_what_they_would_compute_wrongly(kind, change, message, tiny_model):
    with pytest.raises(CapoError, match=message):
        Source(kind, Source(str(tiny_model(kind))).config | change).build()


def test_missing_and_truncated_files_are_named(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(CapoError, match=r"model\.safetensors is not a whole safetensors file"):
        support.load(folder)
    for path in [*folder.glob("tokenizer*"), folder / "model.safetensors"]:
        path.unlink()
    with pytest.raises(CapoError, match=r"neither model\.safetensors"):
        support.load(folder)
    with pytest.raises(CapoError, match="tokenizer"):
        load_tokenizer(str(folder))


def test_the_fingerprint_follows_content_and_not_place(folder, tiny_model):
    original = Source(str(tiny_model("llama"))).fingerprint
    assert Source(str(folder)).fingerprint == original
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors["model.norm.weight"] = np.ones_like(tensors["model.norm.weight"])
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    assert Source(str(folder)).fingerprint != original


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_pytorchs_format_loads_as_safetensors_does(tiny_model, tmp_path, dtype):
    import torch

    from third_party import transformers_reference

    model = transformers_reference.load(tiny_model("gpt_neo")).to(getattr(torch, dtype))
    model.save_pretrained(tmp_path)
    expected = support.load(tmp_path)[1]
    (tmp_path / "model.safetensors").unlink()
    buffers = {"transformer.h.0.attn.attention.masked_bias": torch.tensor(-1e9)}  # As in the first GPT-Neo files.
    torch.save(model.state_dict() | buffers, tmp_path / "pytorch_model.bin")
    assert support.relative_error(support.load(tmp_path)[1], expected) == 0

    torch.save({"hook": print}, tmp_path / "pytorch_model.bin")
    with pytest.raises(CapoError, match="print, which is no tensor"):
        support.load(tmp_path)


def test_a_gated_model_gets_a_message_about_access(tmp_path):
    class GatedHub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_HEAD

    with support.serving(GatedHub) as url:
        env = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path / "hub")}
        result = support.capo(*support.run_arguments("some/gated"), "--workdir", tmp_path, status=2, env=env)
    assert "accept its terms at https://huggingface.co/some/gated" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.full
def test_loading_a_large_model_takes_little_more_than_its_arrays():
    command = [sys.executable, "-m", "tests.models.loading_probe", "HuggingFaceTB/SmolLM2-1.7B-Instruct"]
    overhead = float(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    print(overhead)
    assert 0.9 < overhead <= 1.3
