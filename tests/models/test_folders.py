"""Folders whose config does not tell all: heads, and PEFT's adapters. transformers and PEFT are the reference."""

import json
import shutil

import numpy as np
import peft
import pytest
import safetensors.numpy
import torch

from capo_jax.data.packing import ResponseGroup
from capo_jax.errors import CapoError
from capo_jax.models.sources import Source
from tests import support
from third_party import transformers_reference as reference

PROMPT, RESPONSE = (5, 80, 17, 301), (44, 9, 250, 0)
full = pytest.mark.full


def assert_scores_as(model, folder):
    [[ours]] = support.runner(folder).score([ResponseGroup(PROMPT, (RESPONSE,))])
    assert ours == pytest.approx(reference.response_logprob(model.eval(), PROMPT, RESPONSE), abs=1e-4)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_head_of_its_own_outranks_a_config_that_ties_it(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_scores_as(reference.load(folder), folder)
    assert Source(str(folder)).build().arch == Source(str(tiny_model("llama"))).build().arch


@pytest.mark.parametrize("keeps_table", [False, True])
def test_a_tied_model_may_store_its_head(keeps_table, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("llama_tied"), tmp_path / "model")
    tensors, table = safetensors.numpy.load_file(folder / "model.safetensors"), "model.embed_tokens.weight"
    tensors["lm_head.weight"] = tensors[table].copy() if keeps_table else tensors.pop(table)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert_scores_as(reference.load(folder), folder)
    assert Source(str(folder)).build().arch.tied_head


def save_adapter(base, folder, **options):
    """The model with an adapter whose trainable weights are all random."""
    torch.manual_seed(0)
    model = peft.get_peft_model(reference.load(base), peft.LoraConfig(task_type="CAUSAL_LM", **options))
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight.add_(0.1 * torch.randn_like(weight))
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


MIXED = {"r": 3, "lora_alpha": 5, "rank_pattern": {"v_proj": 7}, "alpha_pattern": {r"layers\.1\..*q_proj": 20}}
ENDS = {"target_modules": ["embed_tokens", "lm_head", "up_proj"]}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", MIXED | {"use_rslora": True}),
        ("llama", {"target_modules": "all-linear", "use_dora": True}),
        ("llama", ENDS | {"modules_to_save": ["norm"]}),
        pytest.param("llama", {"target_modules": ["down_proj"], "layers_to_transform": [1], "r": 64}, marks=full),
        pytest.param("llama_tied", ENDS, marks=full),
        pytest.param("llama_tied", {"target_modules": ["embed_tokens"]}, marks=full),
        pytest.param("llama_tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, marks=full),
        pytest.param("llama_tied", {"modules_to_save": ["lm_head"]}, marks=full),
        pytest.param("llama_tied", {"modules_to_save": ["embed_tokens"]}, marks=full),
        pytest.param("llama_tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, marks=full),
        pytest.param("gpt_neo", {"target_modules": "all-linear", "bias": "all"}, marks=full),
        pytest.param("gpt_neox", {"bias": "lora_only"}, marks=full),
        pytest.param("qwen3", MIXED, marks=full),
        pytest.param("gemma3_vision", {"target_modules": ["q_proj", "up_proj"]}, marks=full),  # In the tower too.
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapters_folder_is_a_model(kind, options, tiny_model, tmp_path):
    assert_scores_as(save_adapter(tiny_model(kind), tmp_path, **options), tmp_path)
    assert len(Source(str(tmp_path)).load_tokenizer()) == support.VOCABULARY


@pytest.mark.parametrize(
    ("kind", "saved"),
    [("llama", None), ("llama", ["embed_tokens", "lm_head"]), pytest.param("llama_tied", None, marks=full)],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_brings_the_tokens_that_were_added_for_it(kind, saved, tiny_model, tmp_path):
    grown = reference.load(tiny_model(kind))
    grown.resize_token_embeddings(grown.config.vocab_size + 2, mean_resizing=False)
    options = {"init_lora_weights": False, "modules_to_save": saved}
    model = peft.get_peft_model(grown, peft.LoraConfig(task_type="CAUSAL_LM", **options)).eval()
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight.add_(0.1 * torch.randn_like(weight))
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    prompt = (grown.config.vocab_size - 1, *PROMPT)
    [[ours]] = support.runner(tmp_path).score([ResponseGroup(prompt, (RESPONSE,))])
    assert ours == pytest.approx(reference.response_logprob(model, prompt, RESPONSE), abs=1e-4)


def test_an_adapter_of_a_compiled_model_loads_and_an_empty_one_is_refused(tiny_model, tmp_path):
    model, path = save_adapter(tiny_model("llama"), tmp_path), tmp_path / "adapter_model.safetensors"
    compiled = {f"_orig_mod.{name}": own.copy() for name, own in safetensors.numpy.load_file(path).items()}
    safetensors.numpy.save_file(compiled, path)
    assert_scores_as(model, tmp_path)
    safetensors.numpy.save_file({}, path)
    with pytest.raises(CapoError, match="holds no tensors"):
        support.load(tmp_path)


def test_an_adapter_beside_base_weights_counts(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    fingerprints = [Source(str(folder)).fingerprint]
    save_adapter(tiny_model("llama"), folder)
    for alpha in (8, 16):
        edit_json(folder / "adapter_config.json", base_model_name_or_path="/gone", lora_alpha=alpha)
        fingerprints.append(Source(str(folder)).fingerprint)
    assert len(set(fingerprints)) == 3
    theirs = reference.load(folder)
    assert not np.allclose(*(reference.logits(each, PROMPT) for each in (theirs, reference.load(tiny_model("llama")))))
    assert_scores_as(theirs, folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "because of peft_type='IA3'. Merge it"),
        ({"init_lora_weights": "pissa"}, "because of init_lora_weights='pissa'"),
        ({"base_model_name_or_path": "/no/such/folder"}, "is an adapter for '/no/such/folder'.* is not a folder"),
        ({"base_model_name_or_path": "llama_odd"}, "is for another model: its model.layers.0.self_attn.._proj fits no"),
    ],
)
def test_an_adapter_that_cannot_be_loaded_says_why(change, message, tiny_model, tmp_path):
    save_adapter(tiny_model("llama"), tmp_path)
    change = {key: str(tiny_model(value)) if value in reference.TINY else value for key, value in change.items()}
    edit_json(tmp_path / "adapter_config.json", **change)
    with pytest.raises(CapoError, match=message):
        support.load(tmp_path)
