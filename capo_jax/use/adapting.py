"""`capo adapt`: a run of its own, on a few annotations, that goes on from another run's model."""

import functools
import os
import pathlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
from etils import epath
from ml_collections import ConfigDict

from capo_jax import seeds, storage
from capo_jax.console import listed, log
from capo_jax.data import additions
from capo_jax.data.corpus import Annotation, Item
from capo_jax.data.files.options import ReadOptions
from capo_jax.errors import CapoError
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.methods.backbone import LanguageModel, Model
from capo_jax.methods.decoder.adapted import Borrowed, Origin
from capo_jax.methods.inputs import Library
from capo_jax.methods.table import METHODS
from capo_jax.models.adapters import reduced
from capo_jax.models.axes import Tree, replicated
from capo_jax.settings.config import DEFAULTS, flatten, make_config
from capo_jax.sweeps.sweeps import run_experiment
from capo_jax.training import meshes
from capo_jax.use.trained import TrainedCell
from capo_jax.workdir.cells import Cell
from capo_jax.workdir.folder import Workdir
from capo_jax.workdir.results import Results

BASE = "base"

_READING = tuple(f"data.{key}" for key in vars(ReadOptions()) if key not in ("instruction", "template", "labels"))
_OF_ONE_FILE = ("data.encoding", "data.metadata")
_OF_THE_MODEL = ("seed", "model.", "lora.", "data.order", "data.max_prompt_tokens", "data.max_response_tokens")
_INHERITED = (
    *("adapt.learning_rate", "sft.learning_rate", "optimizer.", "batch.", "fairness.", "wandb."),
    *("eval.samples", "eval.rows_per_device", "eval.prompts_per_device"),
)
_OPEN = (
    *(*_INHERITED, *_READING, "capo.loss", "capo.beta", "capo.nll_weight", "adapt.epochs"),
    *("mesh.", "model.remat", "model.attention"),
)
_OWN_FIRST = ("adapted", "capo", "adapted_shared", "adapted_pooled", "sft")
_FOR_ANYONE = ("capo_shared", "sft_shared", "sft_pooled")
_MOST_BLENDED = 8
_NLL_WEIGHT = 16.0  # A rejected answer is often nearly right, and pushing it down with CAPO's usual force raises NLL.


def adapt(
    trained: TrainedCell,
    annotator: str,
    source: str,
    workdir: epath.PathLike,
    method: str,
    overrides: Mapping[str, Any],
) -> tuple[Results, Cell]:
    """`method` names the model to go on from. By default it is the annotator's own, or else one for anyone."""
    _check_place(trained, annotator, workdir)
    config = _config(trained, annotator, source, overrides)
    method = trained.named(method) or _default_method(trained, annotator)
    description, weights, has_embedding = _start(trained, annotator, method)
    as_before = make_config({key: trained.config[key] for key in _READING if key not in _OF_ONE_FILE} | {**overrides})
    options = list(dict.fromkeys(ReadOptions.of(each.data) for each in (as_before, config)))
    history = _history(trained, annotator)
    corpus, rejected = additions.read(source, options, trained.task, annotator, history)

    train, dev = (len(corpus.splits[split]) for split in ("train", "dev"))
    log.info(
        "From %s, on %d item(s), %d with a rejected answer. %d are held out.", description, train, len(rejected), dev
    )
    about = {"method": method, "models": storage.digest(trained.models(method)) if method != BASE else None}
    model = LanguageModel(Model.of(config, trained.backbone.source), trained.codec)
    origin = Origin(Borrowed(model, about, int(has_embedding), weights), rejected, history.trained)
    return run_experiment(config, workdir, "adapt", library=Library(given=corpus), origin=origin)


def _check_place(trained: TrainedCell, annotator: str, workdir: epath.PathLike) -> None:
    folder = Workdir.open_or_new(workdir)
    if pathlib.Path(os.path.realpath(folder.root)).is_relative_to(os.path.realpath(trained.cell.root)):
        raise CapoError(f"{trained.cell.root} is left as it is, so --workdir must lie outside it.")
    for cell in (cell for cell in folder.cells if cell.is_finished):
        if "adapted" not in cell.settings["methods"] or cell.settings["data.annotators"] != (annotator,):
            raise CapoError(f"{folder.root} holds another run. Choose a new --workdir.")


def _config(trained: TrainedCell, annotator: str, source: str, overrides: Mapping[str, Any]) -> ConfigDict:
    if fixed := [key for key in overrides if not key.startswith(_OPEN)]:
        raise CapoError(
            f"capo adapt cannot change {fixed[0]}. Its keys are adapt.*, and those that say how to read a file."
        )
    before = flatten(trained.config) | trained.record.get("tuned", {}).get("sft", {})
    settings = {key: value for key, value in before.items() if key.startswith(_OF_THE_MODEL + _INHERITED)}
    settings["model.name"] = trained.record["model"]["name"]  # A folder's whole path.
    settings["model.revision"] = trained.record["model"].get("commit", DEFAULTS["model.revision"])
    own = {"methods": ("unadapted", "adapted"), "data.source": source, "data.annotators": (annotator,)}
    return make_config(settings | own | {"capo.nll_weight": _NLL_WEIGHT, **overrides})


def _default_method(trained: TrainedCell, annotator: str) -> str:
    models = {name: own for name, own in trained.record["models"].items() if not METHODS[name].matches}
    own = (name for name in (*_OWN_FIRST, *models) if annotator in models.get(name, ()))
    anyone = (name for name in (*_FOR_ANYONE, "adapted", "sft", *models) if name in models)
    if not (found := next(own, "") or next(anyone, "")):
        raise CapoError(f"{trained.cell.root} has no language model to adapt.")
    return found


def _start(trained: TrainedCell, annotator: str, method: str) -> tuple[str, Callable[[], Tree], bool]:
    """What it is, how to get its weights, and whether they have an embedding."""
    if method == BASE:
        seed = seeds.derive(trained.config.seed, "lora", annotator)
        return "the base model", functools.partial(trained.backbone.initial_adapter, seed), False
    models, names = trained.models(method), trained.annotators(method)
    if METHODS[method].matches:
        raise CapoError(f"{method} is a baseline, and no model to go on from. Choose another --method.")
    if annotator in names:
        names, description = [annotator], f"{method}'s model of {annotator}"
    elif EVERYONE in models:
        description = f"{method}, to which {annotator} is new" if names else method
    else:
        names = sorted(names, key=lambda name: -models[name]["counts"]["targets"])[:_MOST_BLENDED]
        description = f"the mean of {method}'s models of {listed(sorted(names))}, since {annotator} is new"

    def weights() -> Tree:
        mean, rank = trained.blended({name: 1 / len(names) for name in names}, method), trained.config.lora.rank
        if rank and len(names) > 1 and EVERYONE not in models:
            mesh = trained.backbone.mesh
            return meshes.put_replicated(reduced(jax.device_get(meshes.resharded(mean, replicated(mesh))), rank), mesh)
        return mean

    return description, weights, any("embeddings" in model for model in models.values())


def _history(trained: TrainedCell, annotator: str) -> additions.History:
    def own(items: Iterable[Item]) -> list[Item]:
        names = trained.task.input_names
        return [Item(i.id, {n: i.inputs[n] for n in names}, i.by(annotator)) for i in items if i.by(annotator)]

    if "held_out" in trained.record:
        items = (Item(id, inputs, tuple(map(Annotation._make, by))) for id, inputs, by in trained.record["held_out"])
        is_theirs = annotator in trained.config.data.annotators
        return additions.History(own(items), set(trained.record["trained"] if is_theirs else ()))
    try:
        whole, used = trained.inputs.whole_corpus.splits, trained.inputs.corpus.splits
    except CapoError as error:
        log.warning("%s So the run's own dev items cannot show drift.", error)
        return additions.History()
    return additions.History(
        own(whole["dev"]), *({*map(additions.id_of, own(s))} for s in (used["train"], whole["test"]))
    )
