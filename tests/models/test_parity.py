"""Our models against transformers, on the same files."""

import copy
import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest

from capo_jax.data import demo
from capo_jax.data.encoding import Codec
from capo_jax.data.packing import ResponseGroup
from capo_jax.models import export
from capo_jax.models.adapters import cue
from capo_jax.models.embedder import Embedder
from capo_jax.models.sources import Source
from capo_jax.models.tokenizer import load_tokenizer
from capo_jax.models.transformer import causal_layout, count_parameters
from tests import support
from third_party import transformers_reference as reference

IDS = np.random.default_rng(0).integers(0, support.VOCABULARY, 300)  # Several blocks of attention.
SENTENCES = ["The soup was good.", "No.", "Perhaps the garden was dreary, which may be a complaint. " * 4]


def our_logits(folder):
    policy, params, _ = support.load(folder)
    hidden, _ = policy.model.apply({"params": params}, IDS[None], causal_layout(len(IDS)))
    return np.asarray(hidden[0] @ policy.model.head(params).T)


def full(*kinds):
    return [pytest.param(kind, marks=pytest.mark.full) for kind in kinds]


@pytest.mark.parametrize(
    "kind",
    [
        *("llama", "llama_tied", "llama3", "gpt_neo", "gpt_neox", "gpt_neox_serial", "qwen2_window", "qwen3", "gemma3"),
        *full("qwen2", "qwen3_window", "mistral"),
    ],
)
def test_logits_and_parameter_counts_match(kind, tiny_model):
    theirs = reference.load(tiny_model(kind))
    np.testing.assert_allclose(our_logits(tiny_model(kind)), reference.logits(theirs, IDS), atol=1e-4, rtol=0)
    assert count_parameters(support.load(tiny_model(kind))[1]) == theirs.num_parameters()


def test_both_layouts_of_rope_settings_give_the_same_logits(tiny_model, tmp_path):
    shutil.copytree(tiny_model("llama3"), tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    (tmp_path / "config.json").write_text(json.dumps(config))
    np.testing.assert_array_equal(our_logits(tmp_path), our_logits(tiny_model("llama3")))


def test_pythias_old_names_for_rope_settings_give_the_same_logits(tiny_model, tmp_path):
    shutil.copytree(tiny_model("gpt_neox"), tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"]
    (tmp_path / "config.json").write_text(json.dumps(config | {"rotary_pct": 0.5, "rotary_emb_base": 300}))
    np.testing.assert_allclose(our_logits(tmp_path), reference.logits(reference.load(tmp_path), IDS), atol=1e-4, rtol=0)
    assert np.abs(our_logits(tmp_path) - our_logits(tiny_model("gpt_neox"))).max() > 0.01


@pytest.mark.parametrize(
    ("kind", "older"),
    [
        ("qwen2_window", {}),
        (
            "gemma3",
            {
                "rope_parameters": None,
                "rope_theta": 5000,
                "rope_local_base_freq": 50,
                "rope_scaling": {"rope_type": "linear", "factor": 8},
                "sliding_window_pattern": 2,
            },
        ),
    ],
)
def test_older_files_without_layer_types_give_the_same_model(kind, older, tiny_model):
    source = Source(str(tiny_model(kind)))
    assert Source(kind, source.config | older | {"layer_types": None}).build() == source.build()


def test_a_gemma_that_names_only_its_sizes_has_the_defaults_of_transformers():
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 13, "sliding_window": 1024}
    sparse = {"text_config": sizes | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}}
    whole = transformers.Gemma3Config(**copy.deepcopy(sparse)).to_dict()
    assert Source("sparse", sparse | {"model_type": "gemma3"}).build() == Source("whole", whole).build()


@pytest.mark.parametrize("is_as_published", [True, *full(False)])
def test_a_gemma_with_a_vision_tower_gives_its_text_logits(is_as_published, tmp_path):
    reference.write_tiny_model("gemma3_vision", tmp_path, support.VOCABULARY, save_original_format=is_as_published)
    np.testing.assert_allclose(our_logits(tmp_path), reference.logits(reference.load(tmp_path), IDS), atol=1e-4, rtol=0)


@pytest.mark.full
@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize("kind", ["gemma3", "gemma3_vision"])
def test_gemmas_exports_keep_a_temperature_and_an_annotators_embedding(kind, tiny_model, tmp_path):
    import peft
    import safetensors.torch
    import torch

    policy, base, _ = support.load(tiny_model(kind))
    policy = dataclasses.replace(policy, annotators=1)
    adapter, ids = support.random_adapters(policy, base), np.array([*IDS[:20], *cue()])
    hidden, _ = policy.apply(policy.variables(base, adapter), ids[None], causal_layout(len(ids)))
    norm = export.tempered_norm(policy.model, base, 2.0)
    export.write_peft_adapter(policy, adapter, str(tiny_model(kind)), tmp_path, replaced=norm)
    export.write_embedding(policy.model, adapter["embeddings"], tmp_path)

    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    own = safetensors.torch.load_file(tmp_path / "annotator.safetensors")["embedding"]
    with torch.no_grad():
        embeds = torch.cat([theirs.get_input_embeddings()(torch.tensor(IDS[:20])), own])
        expected = theirs(inputs_embeds=embeds[None]).logits[0]
    np.testing.assert_allclose(hidden[0] @ policy.model.head(base).T / 2, expected, atol=1e-4, rtol=0)


def test_shards_load_as_one_file_does(tiny_model, tmp_path):
    reference.write_tiny_model("llama", tmp_path, support.VOCABULARY, max_shard_size="40KB")
    assert len(Source(str(tmp_path)).weight_files) > 2
    np.testing.assert_array_equal(our_logits(tmp_path), our_logits(tiny_model("llama")))


def assert_scores_and_greedy_text_match(name, groups, row_length, eos, tolerance):
    ours, theirs = support.runner(name, row_length, rows_per_device=1, prompts_per_device=3), reference.load(name)
    expected = [[reference.response_logprob(theirs, b.prompt, r) for r in b.responses] for b in groups]
    np.testing.assert_allclose(ours.score(groups), expected, atol=tolerance, rtol=0)
    prompts = [group.prompt for group in groups]
    generated = ours.generate(prompts, [0] * len(prompts), [0.0, 1.0], 20, eos)
    assert [row[0].ids for row in generated] == [reference.greedy(theirs, prompt, 20, eos) for prompt in prompts]


@pytest.mark.parametrize(
    "kind", ["llama3", "gpt_neo", "gemma3", *full("gpt_neox", "gpt_neox_serial", "qwen2", "qwen3_window", "mistral")]
)
def test_packed_scores_and_cached_decoding_match(kind, tiny_model):
    # Each window is 8 here, so it cuts through prompts and responses alike.
    assert_scores_and_greedy_text_match(tiny_model(kind), support.random_groups(5), 128, 0, 1e-4)


@pytest.mark.full
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/gpt-neo-125m"])
def test_real_weights_match(name):
    tokenizer = load_tokenizer(name)
    story = " ".join(f"On day {day} the ferry carried {day * 7 % 31} sheep." for day in range(34))
    responses = ["Label: -5\nExplanation: They differ.", "Label: neutral\nExplanation: The ferry may have sunk."]
    groups = [
        ResponseGroup(tuple(tokenizer(prompt).input_ids), tuple(tuple(tokenizer(r).input_ids) for r in responses))
        for prompt in (story, "The capital of France is", "The ferry left at noon, and")
    ]
    assert len(groups[0].prompt) > 256  # GPT-Neo's window.
    assert_scores_and_greedy_text_match(name, groups, 512, tokenizer.eos_token_id, 1e-2)


@pytest.mark.full
@pytest.mark.parametrize("size", ["14m", "31m", "70m", "160m", "410m"])
def test_real_pythias_match_and_so_do_their_exports(size, tmp_path):
    """Run with -s, it prints the figures of docs/reference/models.md."""
    name = f"EleutherAI/pythia-{size}"
    codec, theirs, ours = Codec(load_tokenizer(name), demo.TASK), reference.load(name), support.runner(name, 256)
    groups = [
        ResponseGroup(codec.prompt(item.inputs).ids, tuple(codec.response(a).ids for a in item.annotations[:2]))
        for item in list(demo.generate_items("dev"))[:4]
    ]
    exact = np.array(ours.score(groups))
    expected = [[reference.response_logprob(theirs, b.prompt, r) for r in b.responses] for b in groups]
    print(f"{name}: {np.abs(expected - exact).max():.2g} at most a response")
    np.testing.assert_allclose(exact, expected, rtol=1e-3)
    assert_exports_give_our_text(name, ours, [group.prompt for group in groups[:2]], tmp_path, scale=0.4)


def assert_exports_give_our_text(name, ours, prompts, folder, scale=1.0):
    import peft

    adapter = jax.tree.map(lambda w: scale * w, support.random_adapters(ours.policy, ours.base))
    for kind in "adapter", "merged":
        (folder / kind).mkdir()
    export.write_peft_adapter(ours.policy, adapter, str(name), folder / "adapter")
    export.write_model(
        ours.policy.model, ours.policy.merged(ours.base, adapter), Source(str(name)).config, folder / "merged"
    )
    texts = dataclasses.replace(ours, adapter=adapter).generate(prompts, [0] * len(prompts), [0.0], 12, eos=0)
    texts, untuned = [text.ids for (text,) in texts], reference.load(name)
    assert texts != [reference.greedy(untuned, prompt, 12, 0) for prompt in prompts]
    for theirs in peft.PeftModel.from_pretrained(untuned, folder / "adapter"), reference.load(folder / "merged"):
        assert texts == [reference.greedy(theirs, prompt, 12, 0) for prompt in prompts]


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("gpt_neox", ()),
        pytest.param("gpt_neox", ("query_key_value", "dense"), marks=pytest.mark.full),
        pytest.param("qwen2", (), marks=pytest.mark.full),
        *(pytest.param(k, (), marks=pytest.mark.full) for k in ("qwen3_window", "mistral", "gemma3", "gemma3_vision")),
    ],
)
def test_peft_and_transformers_give_our_greedy_text_from_exports(kind, targets, tiny_model, tmp_path):
    ours = support.runner(tiny_model(kind))
    ours = dataclasses.replace(ours, policy=dataclasses.replace(ours.policy, targets=targets))
    assert_exports_give_our_text(tiny_model(kind), ours, [group.prompt for group in support.random_groups(3)], tmp_path)


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_bert_embeddings_match(tiny_model, kind):
    folder = tiny_model(kind)
    ours = Embedder(Source(str(folder)))(SENTENCES)
    np.testing.assert_allclose(ours, reference.sentence_embeddings(folder, SENTENCES), atol=1e-5)


@pytest.mark.full
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased"])
def test_real_bert_embeddings_match(name):
    ours = Embedder(Source(name))(SENTENCES)
    np.testing.assert_allclose(ours, reference.sentence_embeddings(name, SENTENCES), atol=1e-5)


@pytest.mark.full
def test_a_real_roberta_reads_pairs_as_transformers_does():
    name, pairs = "cross-encoder/nli-MiniLM2-L6-H768", [("It rained.", "The street is wet."), ("No.", "Yes, it is.")]
    np.testing.assert_allclose(Embedder(Source(name))(pairs), reference.sentence_embeddings(name, pairs), atol=1e-5)
