"""Where a model comes from: a folder, the Hugging Face hub, or a size preset with random weights."""

import dataclasses
import functools
import hashlib
import os
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

from capo_jax import storage
from capo_jax.errors import CapoError
from capo_jax.models import hub, peft, tensors, tokenizer
from capo_jax.models.families import DECODERS, ENCODERS
from capo_jax.models.tensors import Views
from capo_jax.models.transformer import Transformer, count_parameters, declare

_WEIGHT_LISTS = tuple(
    name + ending for name in ("model.safetensors", "pytorch_model.bin") for ending in ("", ".index.json")
)


@dataclasses.dataclass(frozen=True)
class Source:
    """Files are fetched when first needed, so a config can be read without the weights.

    Attributes:
        preset: The content of a config.json, for a model that has no files.
        revision: A branch, tag or commit on the hub. Empty is the main branch.
        dry: Whether to build the model from its config alone, as for a plan. Its weights cannot be loaded then.
        stored_config: The config.json that a run was trained with, which stands for the one among the files.
    """

    name: str
    preset: Mapping[str, Any] | None = None
    revision: str = ""
    dry: bool = False
    stored_config: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.revision and not self.is_on_hub:
            kind = "a folder" if self.preset is None else "a preset"
            raise CapoError(f"model.revision is for a model on the hub, and {self.name} is {kind}.")

    @property
    def title(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name

    @property
    def is_on_hub(self) -> bool:
        return self.preset is None and not pathlib.Path(self.name).expanduser().is_dir()

    @functools.cached_property
    def commit(self) -> str:
        """What the revision stands for now, if the model is on the hub. Its cache names a folder by that."""
        return self._required(peft.CONFIG_FILE if self.base else "config.json").parent.name if self.is_on_hub else ""

    @functools.cached_property
    def adapter(self) -> peft.PeftAdapter | None:
        """One that is among the files, and is merged into the weights."""
        path = self._optional(peft.CONFIG_FILE) if self.preset is None else None
        return peft.PeftAdapter(self.name, storage.parse_json(storage.read_text(path), str(path))) if path else None

    @functools.cached_property
    def base(self) -> "Source | None":
        """The model that the adapter is for, unless its weights lie beside the adapter."""
        if not self.adapter or (self._optional("config.json") and any(map(self._optional, _WEIGHT_LISTS))):
            return None
        name = str(self.adapter.config.get("base_model_name_or_path") or "")
        try:
            if not name or os.path.realpath(name) == os.path.realpath(self.name):
                raise CapoError("It names no other model.")
            base = Source(name, revision="" if os.path.isdir(name) else self.adapter.config.get("revision") or "")
            base._required("config.json")
        except CapoError as error:
            raise CapoError(
                f"{self.name} is an adapter for {name!r}, by base_model_name_or_path in {peft.CONFIG_FILE}. {error}"
            ) from error
        return base

    def load_tokenizer(self) -> Any:
        """An adapter need not have one of its own."""
        if self.base and not any(map(self._optional, ("tokenizer_config.json", "tokenizer.json"))):
            return self.base.load_tokenizer()
        return tokenizer.load_tokenizer(self.name, self.revision)

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        if given := self.preset or self.stored_config:
            return dict(given)
        if self.base:
            config = self.base.config
        else:
            path = self._required("config.json")
            config = storage.parse_json(storage.read_text(path), str(path))
        if self.adapter and (family := DECODERS.get(config.get("model_type", ""))):
            size = self.adapter.vocabulary(self._adapter_file, family)
            return config | {"vocab_size": size} if size else config
        return config

    @property
    def is_encoder(self) -> bool:
        return self.config.get("model_type") in ENCODERS

    def build(self, families: Mapping[str, type[Transformer]] = DECODERS, **options: Any) -> Transformer:
        model_type = self.config.get("model_type", "")
        if model_type not in families:
            raise CapoError(f"{self.name} has model_type {model_type!r}. Supported: {', '.join(families)}.")
        family = families[model_type]
        try:
            arch = family.read_config(self.config)
        except KeyError as error:
            raise CapoError(f"{self.name}: config.json has no {error}.") from error
        except ValueError as error:
            raise CapoError(f"{self.name}: in config.json, {error}.") from error
        if arch.tied_head and self._has_own_head:
            arch = dataclasses.replace(arch, tied_head=False)
        return family(arch, **options)

    def tensors(self, family: type[Transformer]) -> Views:
        """With any adapter merged. If the config ties the head, the files may hold either of the two tensors."""
        views = self.base.tensors(family) if self.base else tensors.open_tensors(self.weight_files, family)
        table, head = tensors.ends(family)
        if family.read_config(self.config).tied_head and (table in views) != (head in views):
            views |= dict.fromkeys((table, head), views[table if table in views else head])
        return self.adapter.merged(views, self._adapter_file, family) if self.adapter else views

    @functools.cached_property
    def _has_own_head(self) -> bool:
        """As in transformers, the weights outrank a config that says that the head is tied."""
        if self.dry or self.preset is not None or self.is_encoder:
            return False
        family = DECODERS[self.config["model_type"]]
        views = self.tensors(family)
        pair = [views[name] for name in tensors.ends(family) if name in views]
        return bool(pair) and not tensors.are_equal(*pair)

    @functools.cached_property
    def _adapter_file(self) -> pathlib.Path:
        return next(filter(None, map(self._optional, peft.WEIGHT_FILES)), None) or self._required(peft.WEIGHT_FILES[0])

    @functools.cached_property
    def weight_files(self) -> list[pathlib.Path]:
        """Those beneath any adapter."""
        if self.base:
            return self.base.weight_files
        cached = [name for name in _WEIGHT_LISTS if self.is_on_hub and hub.is_cached(self.name, name, self.revision)]
        for name in _WEIGHT_LISTS:
            # Offline, nothing need say that the forms before the cached one do not exist.
            path = self._optional(name) if cached else self.file(name)
            if path and name.endswith(".json"):
                shards = storage.parse_json(storage.read_text(path), str(path)).get("weight_map", {}).values()
                return [self._required(shard) for shard in sorted(set(shards))]
            if path:
                return [path]
        raise self._no_weights()

    def check_access(self, token: str | bool | None = None) -> None:
        """That the weights can be had, without fetching them. With a `token` (False is none), by another machine."""
        if self.base:
            self.base.check_access(token)
        if not self.is_on_hub:
            _ = self.preset or self.weight_files
            return
        names = peft.WEIGHT_FILES if self.base else _WEIGHT_LISTS
        is_here = token is None and any(hub.is_cached(self.name, name, self.revision) for name in names)
        if not is_here and not any(hub.offers(self.name, name, self.revision, token) for name in names):
            raise self._no_weights()

    def _no_weights(self) -> CapoError:
        return CapoError(f"{self.name} has neither model.safetensors nor pytorch_model.bin, whole or in shards.")

    @property
    def stored_bytes(self) -> int:
        """From the config alone. A preset counts as a model that is published in 16 bits."""
        model = dataclasses.replace(self, dry=True).build(ENCODERS if self.is_encoder else DECODERS)
        is_half = self.preset is not None or "16" in str(self.config.get("dtype") or self.config.get("torch_dtype"))
        return count_parameters(declare(model)) * (2 if is_half else 4)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the weights, whatever folder they lie in."""
        return self.hashed(file_hash)

    def hashed(self, of_file: Callable[[pathlib.Path], str]) -> str:
        own = self.base.hashed(of_file) if self.base else storage.digest(list(map(of_file, self.weight_files)))
        return storage.digest([own, of_file(self._adapter_file), self.adapter.scaling]) if self.adapter else own

    def file(self, name: str) -> pathlib.Path | None:
        """A local copy of one of the model's files, or None if the model has no such file."""
        folder = pathlib.Path(self.name).expanduser()
        if folder.is_dir():
            return folder / name if (folder / name).is_file() else None
        return hub.download(self.name, name, self.revision)

    def _optional(self, name: str) -> pathlib.Path | None:
        """Offline, a file that is not in the cache counts as absent. Any other fault recurs with a required file."""
        try:
            return self.file(name)
        except CapoError:
            return None

    def _required(self, name: str) -> pathlib.Path:
        path = self.file(name)
        if path is None:
            raise CapoError(f"{self.name} has no {name}.")
        return path


def file_hash(path: pathlib.Path) -> str:
    if known := hub.cached_hash(path):
        return known
    path = path.resolve()
    stat = os.stat(path)
    memo = storage.cache_folder("hashes") / storage.digest([str(path), stat.st_size, stat.st_ctime_ns])
    if not memo.exists():
        with path.open("rb") as file:
            storage.write_text(memo, hashlib.file_digest(file, "sha256").hexdigest())
    return memo.read_text()
