"""Run by test_meshes.py on simulated devices. Prints how each mesh differs from one device."""

import dataclasses
import functools
import json
import sys

import jax
import numpy as np

from capo_jax.data import packing
from capo_jax.data.pipeline import RowStream
from capo_jax.models import axes
from capo_jax.training import meshes, step
from capo_jax.training.inference import Prompts, Runner, generate_together, score_together
from capo_jax.training.loop import Hyperparameters, Trainer
from capo_jax.training.losses import pairwise
from capo_jax.training.objectives import Objective
from tests import support


def shards(tree):
    """The most pieces that any array really lies in."""
    return max(leaf.size // leaf.addressable_shards[0].data.size for leaf in jax.tree.leaves(tree))


def measure(model, rank, mesh):
    policy, base, _ = support.load(model, rank, mesh)
    adapters, groups = 2 if rank else 1, support.random_groups(11)
    recipe = step.Recipe(policy, Objective(pairwise, 0.3), rows_per_adapter=3)
    rows = support.packed(groups, 64)[: 3 * adapters]
    size = recipe.batch_rows(adapters, mesh)
    batch = meshes.put_batch(packing.stack(rows + [rows[0].blank()] * (size - len(rows))), size, mesh)

    def placed(count, seed=0):
        shardings = axes.shardings(step.state_shapes(policy, count, mesh).weights)
        return jax.device_put(support.random_adapters(policy, base, count, seed), shardings)

    frozen = base if rank else {}
    with jax.set_mesh(mesh):
        grads, metrics = jax.jit(functools.partial(step.gradients, recipe))(frozen, placed(adapters), batch)
    runner = Runner(policy, frozen, placed(1), mesh, 64, prompts_per_device=1)
    others = [
        dataclasses.replace(runner, adapter=placed(1, seed), adapters_at_once=3) for seed in range(3 * bool(rank))
    ]
    prompts = Prompts([group.prompt for group in groups[:3]], [1, 2, 3], [0.0, 1.0])
    found = {
        "loss": metrics["loss"],
        "gradients": grads,
        "scores": np.array(score_together([(own, groups) for own in others or [runner]])),
        "text": generate_together([(own, prompts) for own in others or [runner]], 6, eos=0),
    }
    if mesh.size > 1:
        trainer = Trainer(recipe, frozen, mesh)
        batches = trainer.batches([RowStream(rows[:3], 0, 1, 3)], [0])
        [(state, _)] = trainer.steps(trainer.start([placed(1)]), batches, [Hyperparameters(1, 1e-3)])
        _, *moments = (state.optimizer.arrays[str(place)] for place in range(len(state.optimizer.arrays)))
        tree, half = jax.tree.structure(state.weights), len(moments) // 2
        parts = state.weights, tree.unflatten(moments[:half]), tree.unflatten(moments[half:])
        found["state_shards"] = list(map(shards, parts))
    return found | {"weight_shards": shards(base)}


def main(model, rank, shapes):
    expected = measure(model, rank, meshes.make_mesh(devices=jax.devices()[:1]))
    for shape in shapes:
        found = measure(model, rank, meshes.make_mesh(*shape))
        errors = {name: support.relative_error(found[name], expected[name]) for name in ("loss", "gradients", "scores")}
        yield found | errors | {"text": None, "same_text": found["text"] == expected["text"]}


if __name__ == "__main__":
    print(json.dumps(list(main(sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])))))
