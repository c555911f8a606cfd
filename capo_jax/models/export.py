"""Writes weights as transformers and PEFT read them."""

import json
import pathlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import safetensors.numpy
from flax import traverse_util

from capo_jax.models.adapters import Policy
from capo_jax.models.axes import Tree
from capo_jax.models.transformer import Transformer
from capo_jax.models.weights import named_tensors, tensor_names

SHARD_BYTES = 4 * 2**30


def peft_tensors(model: Transformer, adapter: Tree) -> Iterator[tuple[str, np.ndarray]]:
    for (*path, factor), w_1LRD in traverse_util.flatten_dict(adapter["lora"]).items():
        for name, w_RD in zip(tensor_names(model, tuple(path)), np.asarray(w_1LRD)[0], strict=True):
            yield (
                f"base_model.model.{model.PREFIX}{model.PART}{name}.lora_{factor.upper()}.weight",
                w_RD if factor == "a" else w_RD.T,
            )


def tempered_norm(model: Transformer, params: Tree, temperature: float) -> Tree:
    """The weights to replace so that the logits are divided by `temperature`."""
    own = {name: np.asarray(weight, np.float32) / temperature for name, weight in params[model.LAST_NORM].items()}
    own["weight"] += model.GAIN_OFFSET * (1 / temperature - 1)
    return {model.LAST_NORM: own}


def write_peft_adapter(
    policy: Policy, adapter: Tree, base_name: str, folder: pathlib.Path, revision: str = "", replaced: Tree = None
) -> None:
    """`replaced` are top-level modules whose weights take the place of the base's."""
    layers, prefix = adapter["lora"][policy.model.STACK], policy.model.PREFIX + policy.model.PART
    rank = next(iter(layers.values()))["a"].shape[2]  # A blend's is the sum of its adapters'.
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "revision": revision or None,
        "r": rank,
        "lora_alpha": policy.alpha * rank / policy.rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted(name.rpartition(".")[2] for name in layers),
        **({"exclude_modules": f"(?!{re.escape(prefix)}).*"} if policy.model.PART else {}),
        **({"modules_to_save": [prefix + name for name in replaced]} if replaced else {}),
        "inference_mode": True,
    }
    _write_json(folder / "adapter_config.json", config)
    saved = traverse_util.flatten_dict(replaced or {}, sep=".")
    whole = {f"base_model.model.{prefix}{name}": weight for name, weight in saved.items()}
    _write_tensors(folder / "adapter_model.safetensors", dict(peft_tensors(policy.model, adapter)) | whole)


def write_model(model: Transformer, params: Tree, config: Mapping[str, Any], folder: pathlib.Path) -> None:
    """In float32, since rounding to bfloat16 can undo a small update. The host holds one shard at a time."""
    kept = {key: value for key, value in model.text_config(dict(config)).items() if key != "torch_dtype"}
    own = {"architectures": [model.CLASS], "dtype": "float32", "tie_word_embeddings": model.arch.tied_head}
    _write_json(folder / "config.json", kept | own)
    files: dict[str, str] = {}
    total = 0
    for number, shard in enumerate(_shards(named_tensors(model, params)), start=1):
        name = f"model-{number:05d}.safetensors"
        _write_tensors(folder / name, shard)
        files |= dict.fromkeys(shard, name)
        total += sum(tensor.nbytes for tensor in shard.values())
    if number == 1:
        (folder / name).rename(folder / "model.safetensors")
    else:
        _write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": files})


def write_embedding(model: Transformer, embeddings_11KD: Tree, folder: pathlib.Path) -> None:
    """As `inputs_embeds` takes it, which is after any scaling."""
    embedding_KD = np.asarray(embeddings_11KD)[0, 0] * model.arch.embedding_scale
    _write_tensors(folder / "annotator.safetensors", {"embedding": embedding_KD})


def write_generation_config(eos: int, max_new_tokens: int, folder: pathlib.Path) -> None:
    """Greedy, until EOS. It also sets what a base model's own config would otherwise fill in."""
    ends = {"eos_token_id": eos, "pad_token_id": eos, "max_new_tokens": max_new_tokens}
    plain = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
    _write_json(folder / "generation_config.json", ends | plain)


def _shards(tensors: Iterator[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    for name, tensor in tensors:
        if shard and sum(held.nbytes for held in shard.values()) + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard = {}
        shard[name] = tensor
    yield shard


def _write_tensors(path: pathlib.Path, tensors: Mapping[str, np.ndarray]) -> None:
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    safetensors.numpy.save_file(contiguous, path, metadata={"format": "pt"})


def _write_json(path: pathlib.Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
