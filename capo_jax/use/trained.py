"""The models of a finished cell, for use after the run. Only rival models need its data."""

import collections
import dataclasses
import functools
import math
import tempfile
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np
from etils import epath

from capo_jax import seeds
from capo_jax.console import log
from capo_jax.data.encoding import Codec
from capo_jax.data.tasks import Task
from capo_jax.errors import CapoError, look_up, unknown
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.evaluation.predictions import Output
from capo_jax.methods.adapter_runs import read_weights
from capo_jax.methods.backbone import Backbone, codec_options, make_codec, make_tokenizer
from capo_jax.methods.decoder.decoding import generate_outputs
from capo_jax.methods.decoder.label_choice import label_probabilities
from capo_jax.methods.inputs import Inputs, Library
from capo_jax.models.adapters import blend, for_annotators
from capo_jax.models.axes import Tree
from capo_jax.models.sources import Source
from capo_jax.models.tokenizer import load_tokenizer
from capo_jax.settings.config import Settings, flatten, make_config
from capo_jax.steps.store import Context, Store
from capo_jax.training.inference import Runner
from capo_jax.workdir import fingerprints, migration, versions
from capo_jax.workdir.folder import Workdir

_RUNNERS_KEPT = 8


class TrainedCell:
    def __init__(
        self, workdir: epath.PathLike, cell: int | None = None, devices: tuple[Any, ...] | None = None
    ) -> None:
        self._folder = Workdir.open(workdir)
        self.cell, self.record = self._folder.finished(cell)
        model = self.record["model"]
        # The mesh, kernel and dtype are chosen for the devices at hand, which need not be those that trained.
        settings = {key: value for key, value in self.record["settings"].items() if not key.startswith("mesh.")}
        self.config = make_config(settings | {"model.attention": "auto"}, is_stored=True)
        commit = model.get("commit", "")  # A branch may have moved since.
        source = Source(model["name"], model["preset"], commit, stored_config=model.get("config"))
        self.backbone = Backbone.of(self.config, source, devices)
        self.task = Task.from_record(self.record["task"])
        self.runner = functools.lru_cache(_RUNNERS_KEPT if self.config.lora.rank else 1)(self._runner)

    def fresh(self, allow_stale: bool = False) -> Self:
        """Refuses a cell that is no longer what its settings would give."""
        if not allow_stale and (reason := versions.stale(self._folder.refreshed().cells).get(self.cell.number)):
            raise CapoError(
                f"Cell {self.cell.number} of {self.cell.root} is stale. {reason} Run it again, or use its models as "
                "they are with --allow-stale (in Python, allow_stale=True)."
            )
        return self

    def settings_of(self, method: str) -> Settings:
        """With what tuning chose for the method."""
        return self.record["settings"] | self.record.get("tuned", {}).get(method, {})

    @functools.cached_property
    def codec(self) -> Codec:
        source, options = self.backbone.source, codec_options(self.config)
        if source.preset is None:
            codec = make_codec(source, make_tokenizer(source, ()), self.task, *options)
            for mend in set(self.backbone.mends(codec)) - set(self.record["model"].get("mends", [])):
                log.warning("The model now has %s, unlike when this run trained. Run it again for sound output.", mend)
            return codec
        with tempfile.TemporaryDirectory() as local:
            for name, content in self.cell.tokenizer_files().items():
                (epath.Path(local) / name).write_bytes(content)
            return make_codec(source, load_tokenizer(local), self.task, *options)

    @functools.cached_property
    def inputs(self) -> Inputs:
        """The cell with its data, which must be as they were."""
        if "origin" in self.record:
            raise CapoError(f"{self.cell.root} was made by `capo adapt`, and has too few items for this.")
        places = {key: place for key, (place, _) in fingerprints.sources(self.record.get("fingerprints", {})).items()}
        found = {key: place for key, place in places.items() if epath.Path(place).exists()}
        fixed = {"fairness.swaps": "", "fairness.weight": 0.0}  # Nothing that is read from here has that term.
        config = make_config(flatten(self.config) | found | fixed, is_stored=True)
        library = Library(keeps_leaks=migration.is_old(self.record["fingerprints"]))  # As its stored features do.
        inputs = Inputs(config, library, tuned=self.record.get("tuned", {}))
        if inputs.corpus.digests != self.record["data"]:
            raise CapoError(f"{self.config.data.source} has changed since {self.cell.root} ran on it.")
        return inputs

    @functools.cached_property
    def context(self) -> Context:
        """It finds the steps that the cell ran, whatever their names would be today."""
        markers = migration.markers(self.cell.root, self.record["stages"])
        pinned = {(own["role"], own["owner"]): name for name, own in markers.items()}
        return Context(Store(self.cell.root, pinned), self.backbone.execution)

    def named(self, method: str) -> str:
        """The default, "capo", stands for the model that `capo adapt` made."""
        return "adapted" if method == "capo" and "adapted" in self.record["models"] else method

    @property
    def rivals(self) -> list[str]:
        return list({**self.record.get("rivals", {}), **self.record.get("guesses", {})})

    def models(self, method: str) -> Mapping[str, Any]:
        if method in self.rivals:
            raise CapoError(f"{method} can only generate. Label models and explainers do not score or export.")
        if self.named(method) not in self.record["models"]:
            raise unknown("trained method of this run", method, [*self.record["models"], *self.rivals])
        return self.record["models"][self.named(method)]

    def adapter(self, annotators: str, method: str = "capo") -> Tree:
        """`annotators` is a name, or a blend such as "Ann1=0.7,Ann2=0.3"."""
        known = self.annotators(method)
        return self.blended(parse_blend(annotators, known) if known else {}, method)

    def annotators(self, method: str) -> list[str]:
        """Whom the method tells apart. A pooled model tells nobody."""
        models = self.models(method)
        return models[EVERYONE].get("embeddings", []) if EVERYONE in models else list(models)

    def blended(self, shares: Mapping[str, float], method: str) -> Tree:
        models, known, source = self.models(method), self.annotators(method), self.backbone.source
        is_on_files = self.config.lora.rank and source.preset is None
        if is_on_files and not migration.has_weights(source, self.record["model"]["weights"]):
            raise CapoError(f"The weights of {source.name} are not those that this run's adapters were trained on.")
        if strangers := sorted(shares.keys() - set(known)):
            raise self._not_served(strangers[0], method)
        if EVERYONE in models:
            whole = self._read(models[EVERYONE]["checkpoint"], len(known))
            shares_N = np.array([shares.get(name, 0) for name in known], np.float32)
            return for_annotators(whole, shares_N) if known else whole
        parts: dict[str, float] = collections.defaultdict(float)
        for name, share in shares.items():
            for path, part in models[name].get("blend", {models[name]["checkpoint"]: 1}).items():
                parts[path] += share * part
        adapters = [self._read(path, len(models[known[0]].get("embeddings", ()))) for path in parts]
        return adapters[0] if len(adapters) == 1 else blend(adapters, list(parts.values()))

    def _read(self, checkpoint: str, embeddings: int) -> Tree:
        policy = dataclasses.replace(self.backbone.policy, annotators=embeddings)
        return read_weights(self.cell.root / checkpoint, policy, self.backbone.mesh)

    def _not_served(self, annotator: str, method: str) -> CapoError:
        for lack, own in self.record.get("receipt", {}).get("annotators", {}).get("skipped", {}).items():
            if annotator in own["names"]:
                return CapoError(f"{method} has no model of {annotator}, who has {lack}. `capo adapt` can make one.")
        return unknown("annotator of this run", annotator, self.annotators(method))

    def temperature(self, annotators: str, method: str) -> float:
        """What the method divides its logits by. A blend has the mean of its annotators'."""
        models = self.models(method)
        if EVERYONE in models or not any("temperature" in model for model in models.values()):
            return 1.0
        shares = parse_blend(annotators, models).items()
        return sum(share * look_up(models, name, "annotator of this run")["temperature"] for name, share in shares)

    def _runner(self, annotators: str, method: str) -> Runner:
        runner = self.backbone.runner(self.adapter(annotators, method))
        return dataclasses.replace(runner, temperature=self.temperature(annotators, method))

    def generate(
        self,
        items: Sequence[Mapping[str, str]],
        annotators: str,
        method: str = "capo",
        temperature: float = 0.0,
        seed: int = 0,
    ) -> list[Output]:
        """One output for each item's inputs. A sample depends on the seed and the item's text, not on its place."""
        runner = self.runner(annotators, method)
        prompts = [self.codec.prompt(inputs) for inputs in items]
        if cut := sum(prompt.cut for prompt in prompts):
            log.warning("%d prompts were cut to data.max_prompt_tokens.", cut)
        streams = [seeds.derive(seed, "generate", annotators, self.task.show(inputs)) for inputs in items]
        ids, temperatures = [prompt.ids + runner.cue for prompt in prompts], [temperature * runner.temperature]
        outputs = generate_outputs(runner, self.codec, ids, streams, temperatures, "decoding")
        return [row[0] for row in outputs]

    def label_probabilities(
        self, items: Sequence[Mapping[str, str]], runner: Runner, title: str | None = None
    ) -> np.ndarray:
        """[items, labels]"""
        prompts = [self.codec.prompt(inputs).ids + runner.cue for inputs in items]
        return label_probabilities([(runner, prompts)], self.codec, title)[0]


def parse_blend(text: str, known: Collection[str]) -> dict[str, float]:
    """Each annotator's share. Weights are scaled to add up to 1."""
    if text in known or "=" not in text:
        return {text: 1.0}
    weights: dict[str, float] = {}
    for part in text.split(","):
        name, _, number = (piece.strip() for piece in part.rpartition("="))
        try:
            weight = float(number)
        except ValueError:
            weight = math.nan
        if not name or name in weights or not 0 <= weight < math.inf:
            raise CapoError(
                f"Cannot read {part!r} in the blend. "
                "Give each name once, with a weight of 0 or more: Ann1=0.7,Ann2=0.3."
            )
        weights[name] = weight
    if not (total := sum(weights.values())):
        raise CapoError(f"The weights of the blend {text!r} are all 0.")
    return {name: weight / total for name, weight in weights.items()}
