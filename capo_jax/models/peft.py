"""A LoRA adapter that PEFT saved, merged into the weights beneath it as they are read.

Shapes: O outputs, I inputs, R rank.
"""

import dataclasses
import math
import pathlib
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from capo_jax.errors import CapoError
from capo_jax.models import tensors
from capo_jax.models.tensors import Family, Views

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")

_SCALING = ("lora_alpha", "alpha_pattern", "use_rslora")
# With any of these, an adapter is more than a sum of its factors' product and the stored weights.
_UNSUPPORTED = (
    *("layer_replication", "trainable_token_indices", "alora_invocation_tokens", "target_parameters", "lora_bias"),
    *("use_qalora", "use_bdlora", "arrow_config", "kasa_config"),
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # The others change the base weights too.
# What PEFT and torch.compile put into a tensor's name.
_WRAPPERS = re.compile(r"\b(_orig_mod|base_model\.(_orig_mod\.)?model|base_layer|modules_to_save(\.default)?)\.")
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?(A|B|magnitude_vector)(?:\.weight)?")


@dataclasses.dataclass(frozen=True)
class _Merged:
    base: Any
    b_OR: np.ndarray  # With the scale.
    a_RI: np.ndarray
    magnitudes_O: np.ndarray | None  # DoRA's.

    @property
    def shape(self) -> tuple[int, ...]:
        return tensors.shape_of(self.base)

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        rows, columns = index
        w_OI = np.asarray(self.base[rows, :], np.float32) + self.b_OR[rows] @ self.a_RI
        if self.magnitudes_O is not None:
            w_OI *= (self.magnitudes_O[rows] / np.linalg.norm(w_OI, axis=1))[:, None]
        return w_OI[:, columns]


@dataclasses.dataclass(frozen=True)
class PeftAdapter:
    name: str
    config: Mapping[str, Any]

    def __post_init__(self) -> None:
        found = {key: self.config.get(key) for key in _UNSUPPORTED if self.config.get(key)}
        if self.config.get("peft_type") != "LORA":
            found = {"peft_type": self.config.get("peft_type")}
        elif self.config.get("init_lora_weights", True) not in _PLAIN_STARTS:
            found = {"init_lora_weights": self.config["init_lora_weights"]}
        for key, value in found.items():
            raise self._unsupported(f"{key}={value!r}")

    @property
    def scaling(self) -> list[Any]:
        """All of the config that the merged weights depend on."""
        return [self.config.get(key) for key in _SCALING]

    def merged(self, base: Views, path: pathlib.Path, family: Family) -> Views:
        """Ranks and targets are those of the tensors in `path`. One that is no factor replaces the base's."""
        views = dict(base)
        factors: dict[tuple[str, bool], dict[str, np.ndarray]] = {}
        for name, view in self._tensors(path).items():
            if match := _FACTOR.fullmatch(name):
                factors.setdefault((match[1], bool(match[2])), {})[match[3]] = np.asarray(view[:], np.float32)
            elif not re.fullmatch(family.IGNORED, name := tensors.our_name(name, family)):
                views[name] = view
        for (module, is_table), own in factors.items():
            name = tensors.our_name(f"{module}.weight", family)
            if re.fullmatch(family.IGNORED, name):
                continue
            if not {"A", "B"} <= own.keys():
                raise self._unsupported(f"the tensors of {module}")
            b_OR, a_RI = (own["A"].T, own["B"].T) if is_table else (own["B"], own["A"])
            if name not in views or tensors.shape_of(views[name]) != (len(b_OR), a_RI.shape[1]):
                raise CapoError(f"The adapter in {self.name} is for another model: its {module} fits no weight here.")
            views[name] = _Merged(views[name], self._scale(module, len(a_RI)) * b_OR, a_RI, own.get("magnitude_vector"))
        return views

    def vocabulary(self, path: pathlib.Path, family: Family) -> int | None:
        """The size of its own table of tokens, which PEFT saves when tokens were added."""
        views = {tensors.our_name(name, family): view for name, view in self._tensors(path).items()}
        table = views.get(tensors.ends(family)[0])
        return None if table is None else tensors.shape_of(table)[0]

    def _tensors(self, path: pathlib.Path) -> Views:
        """By their names in the base model. Of a saved module, the trained copy counts."""
        stored = tensors.open_file(path)
        if not stored:
            raise CapoError(
                f"The adapter in {self.name} holds no tensors, so it would score as its base model. Sharded training "
                "saves such a file unless the weights are gathered first."
            )
        names = sorted(stored, key=lambda name: "modules_to_save" in name)
        return {_WRAPPERS.sub("", name): stored[name] for name in names if ".original_module." not in name}

    def _scale(self, module: str, rank: int) -> float:
        alphas = (self.config.get("alpha_pattern") or {}).items()
        own = (alpha for pattern, alpha in alphas if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = next(own, self.config.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def _unsupported(self, what: str) -> CapoError:
        return CapoError(
            f"Cannot load the adapter in {self.name}, because of {what}. "
            "Merge it with PEFT's merge_and_unload(), and give the saved model."
        )
