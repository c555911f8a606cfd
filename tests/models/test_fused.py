"""The libraries' attention kernels, interpreted or compiled. No test here has an accelerator."""

import contextlib
import dataclasses
import os
import re
import socket
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax._src.pallas.mosaic import lowering

from capo_jax.data import packing
from capo_jax.errors import CapoError, RunError
from capo_jax.methods.backbone import Backbone, Model
from capo_jax.models import fused
from capo_jax.models.sources import Source
from capo_jax.training import attention_check, meshes
from capo_jax.training.attention_check import Shape
from capo_jax.training.execution import Execution
from capo_jax.training.objectives import Objective
from capo_jax.training.scoring import response_logprobs
from tests import support
from tests.models.interpreting import kernel_of
from tests.study.test_planning import needs_gpu, programs

full = pytest.mark.full
SHAPE = Shape(heads=4, kv_heads=2, head_width=16, dtype="bfloat16", length=150)


@pytest.fixture(autouse=True)
def _short_checks(monkeypatch):
    monkeypatch.setattr(attention_check, "_TOKENS", 300)
    monkeypatch.setattr(attention_check, "_REPEATS", 1)
    attention_check.compare.cache_clear()


@pytest.mark.parametrize(
    ("platform", "dtype", "tolerance"),
    [
        pytest.param("tpu", "bfloat16", 0.01, marks=full),
        ("gpu", "bfloat16", 0.01),
        *(pytest.param(platform, "float32", 1e-5, marks=full) for platform in ("tpu", "gpu")),
    ],
)
def test_a_kernel_gives_our_values_and_gradients(platform, dtype, tolerance):
    with kernel_of(platform):
        found = attention_check.compare(SHAPE._replace(dtype=dtype), jax.devices()[0])
    assert found.agrees and 0 < found.error < tolerance, found


def plain(mask_BTS, q_BNTH, k_BKSH, v_BKSH):
    inputs = (x.swapaxes(1, 2).astype(jnp.float32) for x in (q_BNTH, k_BKSH, v_BKSH))
    return jax.nn.dot_product_attention(*inputs, mask=mask_BTS[:, None], scale=1.0).swapaxes(1, 2)


FAULTS = {
    "none": plain,
    "rounded": lambda mask, q, k, v: plain(mask, jax.lax.reduce_precision(q, 8, 7), k, v),
    "causal": lambda mask, *qkv: plain(jnp.tril(jnp.ones_like(mask)), *qkv),
    "gradient": lambda mask, q, k, v: plain(mask, q, 1.1 * k - jax.lax.stop_gradient(0.1 * k), v),
    "nan": lambda *inputs: plain(*inputs) * jnp.nan,
}


@full
@pytest.mark.parametrize("fault", FAULTS)
def test_the_check_finds_a_wrong_kernel(fault):
    with kernel_of("tpu"):
        fused.KERNELS["cpu"] = FAULTS[fault]
        found = attention_check.compare(SHAPE, jax.devices()[0])
    assert found.agrees == (fault == "none") and "differs from XLA" in found.detail


@pytest.mark.parametrize(
    ("measured", "auto", "refusal"),
    [
        ((1e-3, 2.0, 1.0), True, None),
        ((1e-3, 1.0, 2.0), False, None),
        ((0.5, 2.0, 1.0), False, "differs from XLA by 5.0e-01"),
        (ImportError("No tokamax"), False, r"does not run \(No tokamax\)"),
    ],
)
def test_a_kernel_is_used_only_after_one_check(measured, auto, refusal, tiny_model, monkeypatch):
    def is_fused(setting):
        backbone = Backbone(Model(Source(str(tiny_model("llama"))), "bfloat16", 4), Execution(attention=setting))
        trainer = backbone.trainer(backbone.recipe(Objective(), 1, 1, 1.0, 0.0), {})
        assert trainer.recipe.policy == backbone.runner({}).policy
        return trainer.recipe.policy.fused

    monkeypatch.setitem(fused.KERNELS, "cpu", plain)
    monkeypatch.setattr(attention_check, "_measure", measure := mock.Mock(side_effect=[measured]))
    assert not is_fused("xla") and not measure.called
    assert is_fused("auto") == auto
    with pytest.raises(RunError, match=refusal) if refusal else contextlib.nullcontext():
        assert is_fused("fused")
    measure.assert_called_once_with(Shape(4, 2, 8, "bfloat16", 512))


def test_a_cpu_has_no_kernel():
    assert not attention_check.uses_kernel("auto", SHAPE, meshes.make_mesh())
    with pytest.raises(CapoError, match="needs a GPU or a TPU, and this is a CPU"):
        attention_check.uses_kernel("fused", SHAPE, meshes.make_mesh())


TWO_HOSTS = """
import jax
from capo_jax.models import fused
from capo_jax.training import attention_check, hosts, meshes
hosts.connect()
fused.KERNELS["cpu"] = None
# With one head, the kernel is the faster on both hosts. With two it is slow on the second, and with three it fails.
attention_check._measure = lambda shape: (0.0, 2.0, {1: 1.0, 2: 3.0}[shape.heads] if jax.process_index() else 1.0)
shapes = [attention_check.Shape(heads, 1, 16, "float32", 128) for heads in (1, 2, 3)]
print("chose", [attention_check.uses_kernel("auto", shape, meshes.make_mesh()) for shape in shapes])
"""


@full
def test_hosts_choose_alike():
    with socket.create_server(("127.0.0.1", 0)) as free:
        env = os.environ | {"CAPO_COORDINATOR": f"127.0.0.1:{free.getsockname()[1]}", "CAPO_PROCESS_COUNT": "2"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    hosts = [
        subprocess.Popen([sys.executable, "-c", TWO_HOSTS], env=env | {"CAPO_PROCESS_INDEX": i}, **pipes) for i in "01"
    ]
    assert all("chose [True, False, False]" in support.finish(host, timeout=120).stdout for host in hosts)


def error_on_a_mesh(folder, platform, *sizes):
    """Of a model's scores and gradient, from those that XLA gives on one device."""
    rows = packing.stack(support.packed(support.random_groups(40), 140)[:4])

    def scores_and_gradient(mesh, is_fused):
        policy, base, _ = support.load(folder, mesh=mesh)
        policy = dataclasses.replace(policy, fused=is_fused)

        def total(adapter, base, rows):
            scores = response_logprobs(policy, policy.variables(base, adapter), rows)
            return scores.sum(), scores

        with jax.set_mesh(mesh):
            inputs = support.random_adapters(policy, base), base, meshes.put_batch(rows, 4, mesh)
            return jax.jit(jax.grad(total, has_aux=True))(*inputs)

    with kernel_of(platform):
        found = scores_and_gradient(meshes.make_mesh(*sizes), True)
    return support.relative_error(found, scores_and_gradient(meshes.make_mesh(devices=jax.devices()[:1]), False))


@full
@pytest.mark.parametrize(("kind", "platform"), [("gemma3", "tpu"), ("gemma3", "gpu"), ("llama_odd", "gpu")])
def test_a_model_on_eight_devices_gives_the_gradient_of_one(kind, platform, tiny_model):
    """Two devices cannot split the 9 heads of llama_odd."""
    call = f"error_on_a_mesh({str(tiny_model(kind))!r}, {platform!r}, 2, 2, 2)"
    command = [sys.executable, "-c", f"from tests.models.test_fused import *; print({call})", "--not-a-flag-of-absl"]
    done = subprocess.run(command, env=os.environ | support.simulated(8), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert 0 < float(done.stdout) < 1e-4


def capo_step(topology, model, dtype="bfloat16", **options):
    settings = {"model.name": model, "model.dtype": dtype, "model.attention": "fused", "data.annotators": ["Ann1"]}
    return programs(topology, **options, **settings, **{"mesh.fsdp": 2, "mesh.tensor": 2})["capo"]


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=full)])
def test_the_step_lowers_for_a_tpu_and_only_float32_asks_for_precision(dtype, monkeypatch):
    modules, lower = [], lowering.lower_jaxpr_to_pipelined_module
    monkeypatch.setattr(
        lowering,
        "lower_jaxpr_to_pipelined_module",
        lambda *a, **k: modules.append(str(found := lower(*a, **k))) or found,
    )
    text = capo_step("v5e-4", "llama-micro", dtype, is_abstract=True).lowered().as_text()
    assert set(re.findall(r'kernel_name = "splash_mha_([a-z]+)', text)) == {"fwd", "dq", "dkv"}
    products = re.findall(r"tpu\.matmul.*", "\n".join(modules))
    assert {"contract_precision<fp32>" in line for line in products} == {dtype == "float32"}


@full
@needs_gpu
@pytest.mark.parametrize(
    ("topology", "model"), [("h100-4", "llama-1b"), ("h100-4", "gemma-3-4b"), ("a100-4", "gemma-3-4b")]
)
def test_the_step_compiles_for_a_gpu(topology, model):
    text = capo_step(topology, model).program.as_text()
    assert "pallas_flash_attention_fwd" in text and "pallas_flash_attention_vjp" in text
