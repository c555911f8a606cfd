"""bfloat16 against float32, with every result rounded as its dtype says."""

import contextlib
import functools
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from capo_jax.data import demo, packing
from capo_jax.models import decoding
from capo_jax.models.tokenizer import load_tokenizer
from capo_jax.models.transformer import causal_layout, tree_layout
from capo_jax.training import generation
from capo_jax.training.head import token_logprobs
from capo_jax.training.inference import Runner
from capo_jax.training.scoring import response_logprobs
from tests import support
from tests.models.interpreting import kernel_of

# A CPU computes bfloat16 in float32, and would otherwise skip most of the rounding.
rounding = functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})
ROWS = packing.stack(support.packed(support.random_groups(3), 64))
REAL = [f"EleutherAI/pythia-{size}" for size in ("14m", "31m", "70m", "160m", "410m")]


def logprobs(policy, base, adapter, ids_BT):
    """Of each token but the first."""
    variables, (rows, length) = policy.variables(base, adapter), ids_BT.shape
    hidden_BTD, _ = policy.apply(variables, ids_BT, causal_layout(length, rows))
    head_VD, next_BT = policy.model.head(variables["params"]), jnp.roll(ids_BT, -1, axis=1)
    return token_logprobs(hidden_BTD, head_VD, next_BT, jnp.int32(length), jnp.ones(rows))[:, :-1]


def test_the_cpu_rounds_as_an_accelerator_would():
    x = jnp.array([1.0], jnp.bfloat16)
    assert rounding(lambda x: (x + 2**-10).astype(jnp.float32) - 1)(x) == 0
    assert rounding(lambda x: (x @ x.at[0].set(1 + 2**-7) * (1 + 2**-7)).astype(jnp.float32))(x) == 1 + 2**-6


@pytest.fixture(scope="module")
def lopsided(tiny_model, tmp_path_factory):
    """As in a real Pythia, all keys share a large part, and so do all rows of the head. Softmax ignores both."""
    folder = shutil.copytree(tiny_model("gpt_neox"), tmp_path_factory.mktemp("lopsided"), dirs_exist_ok=True)
    arch, tensors = support.load(folder)[0].model.arch, safetensors.numpy.load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith("query_key_value.bias"):
            tensor.reshape(arch.heads, 3, -1)[:, 1, arch.rope_width :] = 512
        elif re.match("embed_out|lm_head", name):
            tensor += 32
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("rank", [4, 0])
def test_what_all_keys_or_all_rows_of_the_head_share_costs_no_precision(lopsided, rank):
    ids = np.random.default_rng(0).integers(support.VOCABULARY, size=(1, 64))
    exact, exact_base, _ = support.load(lopsided, rank)
    half, half_base, _ = support.load(lopsided, rank, dtype=jnp.bfloat16)
    adapter = support.random_adapters(exact, exact_base)

    def with_gradient(policy, base):
        found, backward = jax.vjp(lambda weights: logprobs(policy, base, weights, ids), adapter)
        return found, jnp.concatenate([x.ravel() for x in jax.tree.leaves(backward(jnp.ones_like(found)))])

    run = rounding(with_gradient, static_argnums=0)
    (found, gradient), (expected, expected_gradient) = run(half, half_base), run(exact, exact_base)
    assert 0 < np.abs(found - expected).mean() < 0.03
    assert support.relative_error(gradient, expected_gradient) < 0.05


def test_decoding_caches_keys_unrounded_and_counts_their_bytes(lopsided):
    policy, base, mesh = support.load(lopsided, dtype=jnp.bfloat16)
    prompts = [group.prompt for group in support.random_groups(8)]
    found, expected = (
        [text.ids for (text,) in runner.generate(prompts, [0] * 8, [0.0], 4, eos=0)]
        for runner in (Runner(policy, base, {}, mesh, 64), support.runner(lopsided))
    )
    assert sum(ours == theirs for ours, theirs in zip(found, expected, strict=True)) >= 7

    short, long = (generation.Decoder(policy, base, mesh, 0, steps, 0) for steps in (16, 32))
    batch = jax.tree.map(lambda x: x[None], short.lay_out([], generation.Shape(1, 1, 1, 1), 16))
    cache = decoding.begin.eval_shape(policy, base, [{}], *batch, 0, decoding.Until(0, 0), 16).text_cache
    assert [x.dtype for x in cache] == [jnp.float32, jnp.bfloat16]
    assert long.bytes_a_prompt(8, 1) - short.bytes_a_prompt(8, 1) == sum(x.size * x.dtype.itemsize for x in cache)


@pytest.mark.parametrize(("kind", "rank"), [("gpt_neox", 0), ("gpt_neo", 4), ("qwen3", 4)])
def test_only_attention_multiplies_in_float32_and_only_float32_asks_for_precision(tiny_model, kind, rank):
    policy, base, _ = support.load(tiny_model(kind), rank, dtype=jnp.bfloat16)
    gradient = jax.grad(lambda weights: response_logprobs(policy, policy.variables(base, weights), ROWS).sum())
    with jax.default_matmul_precision("highest"):  # As `true_float32` does on an accelerator.
        text = (
            jax.jit(gradient).trace(support.random_adapters(policy, base)).lower(lowering_platforms=("tpu",)).as_text()
        )
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    exact = [line for line in products if not re.search(r": \(tensor<\w+bf16>, tensor<\w+bf16>\)", line)]
    assert [line for line in products if "HIGHEST" in line] == exact
    # The logits in both passes, and the gradients of queries and of keys. Each is for one row and one head.
    assert len(exact) == 4 and all("batching_dims = [0, 1] x [0, 1]" in line for line in exact)


def real_ids(name):
    items, task = demo.generate_items("dev"), demo.TASK
    texts = (task.prompt(item.inputs) + task.response(*item.annotations[i % 4][1:3]) for i, item in enumerate(items))
    return np.reshape(load_tokenizer(name)("\n".join(texts)).input_ids[:768], (6, 128))


@pytest.mark.full
@pytest.mark.parametrize("name", [*REAL, "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_models_keep_their_likelihoods(name):
    """Run with -s, it prints the figures of docs/reference/models.md."""
    ids = real_ids(name)
    exact, half = (
        rounding(logprobs, static_argnums=0)(*support.load(name, dtype=dtype)[:2], {}, ids)
        for dtype in (jnp.float32, jnp.bfloat16)
    )
    error, shift = np.abs(half - exact).mean(), (exact - half).mean()
    print(f"{name}: a token is off by {error:.3f}, and NLL by {shift:+.4f}")
    assert 0.001 < error <= 0.03 and abs(shift) <= 0.005


@pytest.mark.full
@pytest.mark.parametrize("name", [REAL[0], REAL[2], REAL[3]])
def test_fused_kernels_keep_a_real_models_likelihoods_and_gradients(name):
    """The same texts, three to a row of 512. Run with -s, it prints the figures of docs/reference/models.md."""
    slots = np.tile(np.arange(512), (2, 1))
    ids_BT, is_text = np.pad(real_ids(name).reshape(2, -1), [(0, 0), (0, 128)]), slots < 384
    trees = slots % 128 * is_text, np.where(is_text, (slots // 128 + 1) * 128, slots + 1)

    def with_gradient(dtype, platform=None):
        policy, base, mesh = support.load(name, dtype=dtype)

        def total(adapter, base):
            hidden_BTD, _ = policy.apply(policy.variables(base, adapter), ids_BT, tree_layout(*trees, bool(platform)))
            scored = hidden_BTD[:, :384], policy.model.head(base), np.roll(ids_BT, -1, axis=1)[:, :384]
            found = token_logprobs(*scored, jnp.int32(384), jnp.ones(2)).reshape(6, 128)[:, :-1]
            return found.sum(), found

        adapter = jax.tree.map(lambda w: 0.05 * w, support.random_adapters(policy, base))
        with jax.set_mesh(mesh), kernel_of(platform) if platform else contextlib.nullcontext():
            gradient, found = rounding(jax.grad(total, has_aux=True))(adapter, base)
        return found, np.concatenate([np.ravel(x) for x in jax.tree.leaves(gradient)])

    (exact, exact_gradient), errors = with_gradient(jnp.float32), {}
    for platform in None, "tpu", "gpu":
        half, gradient = with_gradient(jnp.bfloat16, platform)
        error, shift = np.abs(half - exact).mean(), (exact - half).mean()
        errors[platform] = support.relative_error(gradient, exact_gradient)
        print(f"{name}, {platform or 'xla'}: token {error:.3f}, NLL {shift:+.4f}, gradient {errors[platform]:.3f}")
        assert 0.001 < error <= 0.03 and abs(shift) <= 0.005
    assert max(errors.values()) < 1.5 * errors[None]
