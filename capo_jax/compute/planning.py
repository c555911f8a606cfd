"""Will it fit, and at what cost? Answered with no weights and no accelerator."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import psutil
from jax.sharding import AbstractDevice, AbstractMesh

from capo_jax.compute import forecast
from capo_jax.compute.programs import Decoding, Program, Scoring, TrainStep
from capo_jax.compute.topologies import CHIPS, GIB, Topology
from capo_jax.console import log
from capo_jax.errors import CapoError
from capo_jax.methods.decoder.decoding import Sampling
from capo_jax.methods.decoder.train import Train
from capo_jax.methods.decoder.trained import CAPO, SFT
from capo_jax.methods.experiment import Experiment
from capo_jax.methods.inputs import Library
from capo_jax.models import axes
from capo_jax.settings.config import Settings
from capo_jax.storage import Record
from capo_jax.training import meshes, placement
from capo_jax.training.generation import DecodeRequest
from capo_jax.training.inference import Runner


def experiment_for(settings: Settings, is_elsewhere: bool, library: Library | None = None) -> Experiment:
    """`is_elsewhere` settles what the config leaves to the device as an accelerator would."""
    if is_elsewhere and settings["model.dtype"] == "auto":
        settings = settings | {"model.dtype": "bfloat16"}
    if is_elsewhere or _given_devices(settings):
        settings = settings | {"batch.microbatches": settings["batch.microbatches"] or 1}
    return forecast.dry_experiment(settings, library)


def mesh_for(experiment: Experiment, topology: Topology, memory: float, is_abstract: bool = False) -> Any:
    """An abstract one needs no compiler."""
    sizes = experiment.subject.mesh_sizes(topology.chips, memory)
    if not is_abstract:
        return meshes.make_mesh(**sizes, devices=topology.devices())
    device = AbstractDevice(topology.chip.kind, None, "gpu" if topology.is_gpu else "tpu")
    return AbstractMesh(meshes.mesh_shape(topology.chips, **sizes), axes.MESH_AXES, abstract_device=device)


def programs_of(experiment: Experiment, mesh: Any, memory: float | None) -> dict[str, Any]:
    """The SFT step, the CAPO step if the config has one, the scorer and the decoder."""
    cell, config = experiment.inputs, experiment.config
    context = forecast.context_of(experiment, (mesh, memory))
    backbone, has_pairs = cell.model.on(context), any(isinstance(s, Train) and s.prefers for s in experiment.own_steps)
    methods, shape = [SFT, CAPO] if has_pairs else [SFT], (config.batch.row_length, config.capo.max_contrasts)
    annotators, policy = cell.annotators[: backbone.adapters_at_once(config.batch.rows)], backbone.policy
    recipes = {method.name: method.step(cell, annotators[0]).recipe(context, len(annotators)) for method in methods}
    steps = {name: TrainStep(recipe, len(annotators), *shape, mesh) for name, recipe in recipes.items()}

    def prompts(annotator: str) -> list[DecodeRequest]:
        items, temperatures = cell.held_out(config.eval.splits[0], annotator), tuple(Sampling.of(config).temperatures())
        return [DecodeRequest(0, cell.language_model.codec.prompt(item.inputs).ids, 0, temperatures) for item in items]

    weights = placement.frozen_shapes(policy, mesh), axes.place(policy.declare(), jnp.float32, mesh)
    sizes = config.batch.row_length, config.eval.rows_per_device, config.eval.prompts_per_device
    runner = Runner(policy, *weights, mesh, *sizes, adapters_at_once=backbone.adapters_at_once(), memory=memory)
    decoding = Decoding(runner, list(filter(None, map(prompts, annotators))), config.data.max_response_tokens)
    return {**steps, "scoring": Scoring(runner), **({"decoding": decoding} if decoding.prompts else {})}


def smallest_fitting(settings: Settings, topologies: Sequence[Topology], library: Library | None = None) -> Topology:
    """By the estimate, with room for decoding's copy of the weights. Of one topology, that one."""
    if len(topologies) == 1:
        return topologies[0]
    experiment, given = experiment_for(settings, True, library), _given_devices(settings) or 1
    is_fixed = settings["mesh.data"] and settings["mesh.fsdp"]
    for topology in topologies:
        if topology.chips % given or (is_fixed and topology.chips != given):
            continue
        if "decoder" not in experiment.needs:
            return topology
        memory = topology.chip.memory
        programs = programs_of(experiment, mesh_for(experiment, topology, memory, is_abstract=True), memory)
        needed = max(program.estimated_bytes() for program in programs.values())
        if needed <= placement.ESTIMATE_SHARE * memory and not _decodes_slowly(programs):
            return topology
    last = topologies[-1].name
    raise CapoError(f"{settings['model.name']} fits no size up to {last}. `capo plan --topology {last}` says why.")


def make_plan(
    settings: Settings, topology: Topology | None, utilization: float, memory: float | None, peak_flops: float | None
) -> Record:
    """`memory` and `peak_flops` describe one device. They default to the topology's, and `memory` to this machine's."""
    experiment = experiment_for(settings, is_elsewhere=bool(topology or memory))
    if experiment.subject.model.is_encoder:
        raise CapoError("A plan is for training a decoder, and this config has only label models.")
    costs = list(forecast.step_costs(experiment).values())
    if None in costs:
        log.warning("Label models and their explainers are not counted.")
    backbone = experiment.subject
    if topology:
        memory = memory or topology.chip.memory
        mesh = mesh_for(experiment, topology, memory)
    else:
        memory, count = memory or backbone.memory, _given_devices(settings) or jax.device_count()
        mesh = AbstractMesh(meshes.mesh_shape(count, **backbone.mesh_sizes(count, memory)), axes.MESH_AXES)
    programs = programs_of(experiment, mesh, memory)
    measured = {name: _measure(name, program, compiles=bool(topology)) for name, program in programs.items()}
    available = int(memory or psutil.virtual_memory().total)
    too_large = {name for name, (size, accepted) in measured.items() if size > available or not accepted}

    cost = forecast.total(costs)
    chip = topology.chip if topology else CHIPS["v5e"]
    peak_flops = peak_flops or (chip.float32_flops if settings["model.dtype"] == "float32" else chip.peak_flops)
    decoding = programs.get("decoding")
    return {
        "model": settings["model.name"],
        "parameters": backbone.parameters["total"],
        "non_embedding_parameters": backbone.parameters["non_embedding"],
        "trainable_parameters": backbone.parameters["trainable"],
        "dtype": backbone.model.dtype,
        "topology": topology and topology.name,
        "devices": mesh.size,
        "mesh": dict(mesh.shape),
        "decoding_mesh": dict((decoding.mesh if decoding else mesh).shape),
        "rows_per_device": programs["sft"].rows_per_device,
        "remat": programs["sft"].recipe.policy.model.remat,
        "memory_source": "compiler" if topology else "estimate",
        "bytes_per_step": {name: size for name, (size, _) in measured.items() if isinstance(programs[name], TrainStep)},
        "bytes_per_program": {name: size for name, (size, _) in measured.items()},
        "bytes_per_device": max(size for size, _ in measured.values()),
        "bytes_available": available,
        "fits": not too_large,
        "disk_bytes": backbone.source.stored_bytes,
        "tokens": cost.tokens,
        "flops": cost.flops,
        "peak_flops": peak_flops,
        "utilization": utilization,
        "chip_hours": cost.flops / (peak_flops * utilization) / 3600,
        "advice": _advice(programs, too_large, available),
    }


def _measure(name: str, program: Program, compiles: bool) -> tuple[int, bool]:
    if not compiles:
        return round(program.estimated_bytes()), True
    log.info("Compiling %s", name)
    return program.compiled_bytes()


def _decodes_slowly(programs: dict[str, Any]) -> bool:
    return "decoding" in programs and programs["decoding"].mesh.shape["fsdp"] > 1


def _given_devices(settings: Settings) -> int:
    """How many the config's mesh names, if it names any."""
    sizes = [settings[f"mesh.{axis}"] for axis in axes.MESH_AXES]
    return 0 if sizes == [0, 0, 1] else math.prod(max(size, 1) for size in sizes)


def _advice(programs: dict[str, Any], too_large: set[str], available: int) -> list[str]:
    step = programs["sft"]
    recipe, shards, state = step.recipe, meshes.batch_shards(step.mesh), step.state_bytes()
    real, padded = step.adapters * recipe.rows_per_adapter, recipe.batch_rows(step.adapters, step.mesh)
    too_much_state = state > 0.9 * available
    too_long = bool(too_large - {"scoring", "decoding"}) and not too_much_state
    enough = 2 ** math.ceil(math.log2(max(1, state * step.mesh.size / (0.6 * available))))
    options = {
        f"Weights, gradients and optimizer state alone take {state / GIB:.1f} GiB a device. Spread them over "
        f"{enough} devices or more.": too_much_state,
        "Train adapters (lora.rank=16) and not all weights.": not recipe.policy.rank,
        "Raise mesh.fsdp, so that weights are split further.": step.mesh.shape["data"] > 1,
        "Set model.dtype=bfloat16.": recipe.policy.model.dtype == jnp.float32,
        "Set model.remat=true.": too_long and not recipe.policy.model.remat,
        f"Raise batch.microbatches, up to {step.rows_per_device}.": too_long
        and step.rows_per_device > recipe.microbatches,
        "Lower batch.adapters, so that fewer run at once.": step.adapters > 1,
        "Lower batch.row_length, or take more devices.": too_long,
        "Lower eval.rows_per_device.": "scoring" in too_large and not too_much_state,
        "Lower eval.prompts_per_device or eval.samples.": "decoding" in too_large and not too_much_state,
    }
    advice = [text for text, applies in options.items() if applies and too_large]
    if _decodes_slowly(programs) and not too_large:
        advice.append(
            "Decoding has no room for its own copy of the weights, so it gathers them for every token, which is slow. "
            "Set mesh.tensor, or take more devices."
        )
    if real < padded:
        rows = math.lcm(shards * recipe.microbatches, step.adapters) // step.adapters
        advice.append(
            f"{padded - real} of a step's {padded} rows are empty. A multiple of batch.rows={rows} fills them."
        )
    return advice
