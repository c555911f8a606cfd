"""Plans, and what the compilers make of the real programs. No accelerator is needed."""

import importlib.util
import json
import math
import re

import pytest

import capo_jax
from capo_jax import cli, load_config
from capo_jax.cli.configs import choose
from capo_jax.compute import bill, forecast, planning
from capo_jax.compute.gpus import GPUS
from capo_jax.compute.rates import Load, Rates
from capo_jax.compute.topologies import CHIPS, GIB, find_topologies, peak_flops_of
from capo_jax.errors import CapoError
from capo_jax.launch import requirements
from capo_jax.settings.config import flatten
from tests import support

needs_tpu = pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="the `tpu` extra is not installed")
needs_gpu = pytest.mark.skipif(not importlib.util.find_spec("jax_cuda12_plugin"), reason="the `plan` extra is Linux's")


def programs(name, is_abstract=False, **settings):
    (topology,) = find_topologies(name)
    experiment = planning.experiment_for(flatten(load_config(support.LEAN, settings)), is_elsewhere=True)
    mesh = planning.mesh_for(experiment, topology, topology.chip.memory, is_abstract)
    return planning.programs_of(experiment, mesh, topology.chip.memory)


def plan(capsys, settings, *options):
    assert cli.main(["plan", "--config", support.LEAN, *support.flags(settings), "--json", *options]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_plan_counts_the_published_parameters_and_says_what_to_change(capsys):
    whole = plan(capsys, {"model.name": "llama-7b", "lora.rank": 0, "mesh.fsdp": 4}, "--memory-gib=16")
    assert (whole["parameters"], whole["devices"], whole["fits"]) == (6_738_415_616, 4, False)
    assert whole["bytes_per_device"] > 16 * whole["parameters"] / 4  # Weights, gradient and two moments.
    assert any("lora.rank" in line for line in whole["advice"])
    assert whole["chip_hours"] == pytest.approx(whole["flops"] / (0.3 * 197e12) / 3600)


def test_a_model_that_the_hub_refuses_is_planned_as_its_preset_with_one_warning(caplog, monkeypatch):
    def refuse(*_):
        raise CapoError("The hub refused access.")

    monkeypatch.setattr("capo_jax.models.hub.download", refuse)
    settings = flatten(load_config(support.LEAN, {"model.name": "EleutherAI/pythia-12b"}))
    topology = planning.smallest_fitting(settings, find_topologies("h100"))
    found = planning.make_plan(settings, None, 0.3, topology.chip.memory, None)
    assert (found["model"], found["parameters"]) == ("EleutherAI/pythia-12b", 11_846_072_320)
    assert sum("refused access. Counting with the preset pythia-12b" in line for line in caplog.messages) == 1


def test_float32_is_priced_at_its_own_peak(capsys):
    usual, exact = (plan(capsys, {"model.dtype": dtype}) for dtype in ("auto", "float32"))
    assert exact["chip_hours"] == pytest.approx(6 * usual["chip_hours"])


@pytest.mark.parametrize("name", GPUS)
def test_a_gpus_float32_peak_is_what_its_lanes_give(name):
    gpu = GPUS[name]
    lanes = {8: 64, 9: 128}[gpu.capability]
    assert gpu.float32_flops == pytest.approx(2 * lanes * gpu.cores * gpu.clock_ghz * 1e9, rel=0.01)


def test_matched_baselines_leave_no_training_uncounted():
    matched = forecast.dry_experiment(flatten(load_config(support.LEAN, {"methods": ("sft_matched", "capo")})))
    assert None not in forecast.step_costs(matched).values()


@pytest.mark.parametrize(("name", "chips"), [("v4-8", 4), ("v5litepod-16", 16), ("v5p-32", 16), ("H100-6", 6)])
def test_accelerators_go_by_their_usual_names(name, chips):
    assert [topology.chips for topology in find_topologies(name)] == [chips]


@pytest.mark.parametrize(
    ("name", "message"), [("v5e-12", r"v5e-12.*v5e-8, v5e-16"), ("h100-0", "h100-1, h100-2"), ("b200-8", "a100, ")]
)
def test_an_unknown_one_is_refused_with_those_like_it(name, message):
    with pytest.raises(CapoError, match=message):
        find_topologies(name)


def test_a_devices_peak_is_found_by_the_name_that_jax_gives_it():
    kinds = ["NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-40GB", "TPU v5", "TPU v5 lite", "cpu"]
    assert list(map(peak_flops_of, kinds)) == [989e12, 312e12, 459e12, 197e12, None]


@pytest.mark.parametrize(
    ("model", "rank", "topology", "training", "decoding"),
    [
        ("llama-8b", 16, "h100-8", (8, 1, 1), (8, 1, 1)),  # 15 GiB are a quarter of what JAX may use.
        ("llama-8b", 16, "v5e-8", (1, 8, 1), (2, 1, 4)),
        ("llama-70b", 16, "h100-8", (1, 8, 1), (1, 1, 8)),
        ("llama-70b", 16, "h100-4", (1, 4, 1), (1, 4, 1)),  # There is no room for a copy.
        ("llama-1b", 0, "h100-8", (1, 8, 1), (8, 1, 1)),
    ],
)
def test_weights_stay_whole_where_they_fit(model, rank, topology, training, decoding):
    found = programs(topology, is_abstract=True, **{"model.name": model, "lora.rank": rank})
    assert (found["capo"].mesh.axis_sizes, found["decoding"].mesh.axis_sizes) == (training, decoding)


@pytest.mark.parametrize(("topology", "chunk"), [("v5e-4", 512), ("h100-4", 256)])
def test_all_programs_lower_for_accelerators_and_float32_is_float32(topology, chunk):
    settings = {"model.dtype": "float32", "mesh.fsdp": 4, "batch.row_length": 1024, "data.annotators": ["Ann1"]}
    found = programs(topology, is_abstract=True, **settings, **{"model.name": "llama-nano", "batch.rows": 4})
    assert list(found) == ["sft", "capo", "scoring", "decoding"]
    texts = {name: program.lowered().as_text() for name, program in found.items()}
    for text in texts.values():
        products = re.findall(r"stablehlo\.dot_general.*", text)
        assert products and all("precision = [HIGHEST, HIGHEST]" in product for product in products)
    assert re.search(rf"tensor<4x{chunk}x32xf32>, tensor<512x32xf32>\) -> tensor<4x{chunk}x512xf32>", texts["capo"])


def shapes(text):
    return [tuple(map(int, found.split(","))) for found in re.findall(r"\b(?:f32|bf16)\[([\d,]+)\]", text)]


def assert_no_whole_model_and_no_whole_logits(step):
    policy, text = step.recipe.policy, step.program.as_text()
    arch = policy.model.arch
    gathered = set(shapes(" ".join(re.findall(r"= (.*?) all-gather(?:-start)?\(", text))))
    one_matrix = arch.mlp_width * arch.width
    assert gathered
    # Larger than a layer's matrix are only the vocabulary's table and the small factors of adapters.
    large = [shape for shape in gathered if math.prod(shape) > one_matrix]
    assert not [shape for shape in large if arch.vocab_size not in shape and policy.rank not in shape]
    assert not [shape for shape in shapes(text) if arch.vocab_size in shape and step.row_length in shape]


def gathered_in_loops(text):
    """The shapes that are gathered in the body of any loop, or in anything that such a body calls."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", text, re.M | re.S))
    waiting, inside = re.findall(r"body=%([\w.-]+)", text), set()
    assert waiting
    while waiting:
        inside.add(name := waiting.pop())
        waiting += (set(re.findall(r"%([\w.-]+)", bodies[name])) & bodies.keys()) - inside
    return shapes(" ".join(re.findall(r"= (.*?) all-gather(?:-start)?\(", "".join(bodies[name] for name in inside))))


def gathers_weights(decoding):
    arch = decoding.runner.policy.model.arch
    gathered = gathered_in_loops(decoding.program.as_text())
    return any({arch.width, arch.mlp_width} <= set(shape) for shape in gathered) or any(
        math.prod(shape) >= arch.width * arch.kv_heads * arch.head_width and shape.count(arch.width) and len(shape) < 4
        for shape in gathered
    )


@needs_gpu
@pytest.mark.full
def test_all_programs_of_an_8b_model_compile_and_fit_eight_h100s_and_no_token_gathers_weights(capsys, monkeypatch):
    found, programs_of = {}, planning.programs_of
    monkeypatch.setattr(planning, "programs_of", lambda *arguments: found.update(programs_of(*arguments)) or found)
    planned = plan(capsys, {"model.name": "llama-8b"}, "--topology=h100-8")
    assert (planned["fits"], planned["memory_source"], planned["disk_bytes"]) == (True, "compiler", 16_060_522_496)
    assert planned["bytes_available"] == pytest.approx(0.75 * 79.1 * GIB, rel=1e-3)
    assert list(planned["bytes_per_program"]) == ["sft", "capo", "scoring", "decoding"]
    assert min(planned["bytes_per_program"].values()) > planned["disk_bytes"]
    assert not gathers_weights(found["decoding"])


@needs_gpu
@pytest.mark.full
@pytest.mark.parametrize(("topology", "tensor"), [("a100_40-8", 2), ("h200-8", 1)])
def test_split_weights_are_moved_once_for_decoding(topology, tensor, monkeypatch):
    settings = {"model.name": "llama-8b", "mesh.fsdp": 8}
    found = programs(topology, **settings)
    assert found["decoding"].mesh.shape["tensor"] == tensor and not gathers_weights(found["decoding"])
    assert_no_whole_model_and_no_whole_logits(programs(topology, **settings, **{"batch.row_length": 768})["capo"])
    monkeypatch.setattr("capo_jax.training.placement._COPY_SHARE", 0)
    assert gathers_weights(programs(topology, **settings)["decoding"])


@needs_gpu
@pytest.mark.full
def test_an_8b_model_tuned_whole_does_not_fit_one_h100(capsys):
    found = plan(capsys, {"model.name": "llama-8b", "lora.rank": 0}, "--topology=h100-1")
    assert not found["fits"] and "Spread them over" in found["advice"][0]


@needs_tpu
@pytest.mark.parametrize(
    "topology", ["v5e-4", *(pytest.param(name, marks=pytest.mark.full) for name in ("v4-8", "v6e-4"))]
)
def test_the_capo_step_compiles_for_a_tpu(topology):
    step = programs(topology, **{"model.name": "llama-30m", "mesh.fsdp": 4, "batch.row_length": 768})["capo"]
    size, accepted = step.compiled_bytes()
    assert accepted and step.state_bytes() / 2 < size < GIB
    assert_no_whole_model_and_no_whole_logits(step)


@needs_tpu
@pytest.mark.full
@pytest.mark.parametrize(
    ("model", "rank", "rows", "topology"),
    [
        ("gpt-neo-2.7b", 0, 16, "v5e-16"),
        ("llama-7b", 16, 2, "v5e-8"),
        ("llama-8b", 0, 16, "v5p-32"),
        ("llama-70b", 16, 8, "v5p-64"),
    ],
)
def test_large_models_fit_with_a_long_row_on_each_chip(model, rank, rows, topology, capsys, monkeypatch):
    steps, programs_of = {}, planning.programs_of
    monkeypatch.setattr(planning, "programs_of", lambda *arguments: steps.update(programs_of(*arguments)) or steps)
    settings = {"model.name": model, "lora.rank": rank, "batch.rows": rows, "batch.row_length": 1024}
    found = plan(capsys, settings, f"--topology={topology}")
    print(found)
    assert (found["fits"], found["rows_per_device"], found["memory_source"]) == (True, 1, "compiler")
    assert_no_whole_model_and_no_whole_logits(steps["capo"])


@needs_tpu
@pytest.mark.full
def test_the_compiler_refuses_what_does_not_fit(capsys):
    settings = {"model.name": "llama-8b", "lora.rank": 0, "batch.rows": 4, "batch.row_length": 1024}
    found = plan(capsys, settings, "--topology=v5e-4")
    print(found)
    assert not found["fits"] and found["bytes_per_device"] > 16 * GIB
    assert "Spread them over" in found["advice"][0]


def bills_of(config, *overrides, cells=1):
    return list(bill.bills(choose(config, overrides, None).cells[:cells]))


def test_a_forecast_counts_tuning_and_says_when_chips_are_left_empty():
    small = ["data.max_items=24", "lora.rank=4"]
    (plain,), (tuned,) = (bills_of(support.LEAN, *small, *more) for more in ([], ["tune.keys=sft.learning_rate"]))
    assert plain.seconds["tuning"] == 0 < min(plain.seconds[part] for part in bill.PARTS[1:])
    assert [len(group.steps) for group in tuned.groups if group.is_trial] == [3 * 4, 2 * 4]
    assert tuned.slots > 3 * plain.slots and tuned.seconds["training"] < plain.seconds["training"]

    (four,), (sixteen,) = (bills_of(support.LEAN, *small, f"hardware.devices=h100-{n}") for n in (4, 16))
    assert (four.dtype, four.remat, four.warning) == ("bfloat16", False, "")
    assert sixteen.fill == pytest.approx(four.fill / 4) and "no row for 75%" in sixteen.warning
    assert sixteen.chip_hours == pytest.approx(16 * sum(sixteen.seconds.values()) / 3600)


def test_a_forecast_uses_the_rates_that_were_measured_on_its_device(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPO_CACHE_DIR", str(tmp_path))
    load = Load(flops=4e12, elements=6e9)
    measured = Rates.fitted(load, seconds=0.04, matmul_rate=5e14, compile_seconds=12.0)
    assert measured.seconds(load) == pytest.approx(0.04) and Rates.of("H100", "bfloat16").source == "assumed"
    measured.store("NVIDIA H100 80GB HBM3", "bfloat16")
    assert Rates.of(CHIPS["h100"].kind, "bfloat16") == measured != Rates.of(CHIPS["h100"].kind, "float32")


@pytest.mark.parametrize(("rows", "setting", "remat"), [(1, "auto", False), (64, "auto", True), (64, "false", False)])
def test_remat_is_on_only_where_a_step_would_not_fit(rows, setting, remat):
    changed = {"model.name": "llama-8b", "lora.rank": 16, "batch.rows": rows, "model.remat": setting}
    found = planning.make_plan(flatten(load_config(support.LEAN, changed)), None, 0.3, 59 * 2**30, None)
    assert found["remat"] == remat and found["fits"] == (rows == 1 or remat)


def test_a_launch_that_would_leave_chips_empty_says_so(caplog):
    cells = choose(support.LEAN, ["lora.rank=4"], None).cells
    requirements.by_hardware(cells, "h100-4")
    assert not caplog.text
    requirements.by_hardware(cells, "h100-8")
    assert "4 row(s) for the 8 chips" in caplog.text


def test_too_large_a_grid_is_refused_before_it_is_made():
    with pytest.raises(CapoError, match="10,000 cells"):
        capo_jax.grid(*(capo_jax.axis(key, range(1000)) for key in ("seed", "lora.rank", "batch.rows")))


@pytest.mark.full
@pytest.mark.parametrize("ladder", ["scale_pythia", "scale_llama", "scale_qwen"])
def test_a_ladder_fills_the_hardware_that_it_asks_for(ladder, public_data):
    for own in bills_of(ladder, cells=None):
        assert own.fill >= 0.9 and (own.dtype, own.remat, own.warning) == ("bfloat16", False, ""), own.model
