"""The content of cell.json: what a cell ran, what that cost, and where its files are."""

import dataclasses

import jax
from etils import epath

from capo_jax.models.transformer import count_parameters
from capo_jax.storage import Record
from capo_jax.study import provenance
from capo_jax.study.backbone import family_of
from capo_jax.study.experiment import Experiment
from capo_jax.study.explaining import Explaining
from capo_jax.study.label_prediction import GUESSES_FILE
from capo_jax.study.methods import LABELLERS
from capo_jax.study.prediction import PREDICTIONS_FILE, SCORES_FILE
from capo_jax.study.stages import Stage
from capo_jax.study.trainees import CURVE_FILE, checkpoint_of
from capo_jax.study.workdir import Cell


def family(experiment: Experiment) -> str:
    return experiment.config.model.family or family_of(experiment.subject.source.name)


def make_record(experiment: Experiment, cell: Cell) -> Record:
    """Paths are stored, not worked out again, so a release with other stage keys still finds the files."""
    backbone, source, labelling = experiment.subject, experiment.subject.source, experiment.labelling
    done = {stage.key: stage.record() for stage in experiment.stages()}

    def relative(path: epath.Path) -> str:
        return path.relative_to(cell.root).as_posix()

    def model(method: str, annotator: str) -> Record:
        stage = experiment.training_stage(method, annotator)
        lineage = [stage.key, *(stage.inputs[parent] for parent in ("sft", "reference") if parent in stage.inputs)]
        return {
            "checkpoint": relative(checkpoint_of(stage)),
            "curve": relative(stage.output(CURVE_FILE)),
            "flops": sum(done[key]["flops"] for key in lineage),
            "counts": done[stage.key]["counts"],
        }

    def rival(method: str) -> Record:
        model = LABELLERS[method].model if method in LABELLERS else "passport"
        own: list[Stage] = labelling.training_stages(model)
        earlier = [stage for split, stage in labelling.feature_stages.items() if split == "train"]
        if method in LABELLERS:
            name, parameters = labelling.encoder.source.name, labelling.encoder.parameters
            trainable = count_parameters(labelling.classifier(model).declare(len(own)))
            about = {"model": name, "family": family_of(name), "parameters": parameters | {"trainable": trainable}}
        else:
            own, earlier = [experiment.explainer_stage(method)], earlier + own
            trainable = count_parameters(Explaining(experiment, method).policy.declare())
            about = {"parameters": backbone.parameters | {"trainable": trainable}}
        return about | {
            "checkpoints": [relative(checkpoint_of(stage)) for stage in own],
            "curves": [relative(stage.output(CURVE_FILE)) for stage in own],
            "flops": sum(done[stage.key]["flops"] for stage in earlier + own),
        }

    return {
        "settings": cell.settings,
        "commit": provenance.commit(),
        "versions": provenance.versions(),
        "devices": {
            "kind": jax.devices()[0].device_kind,
            "mesh": dict(backbone.mesh.shape),
            "processes": jax.process_count(),
        },
        "model": {
            "name": source.name,
            "is_encoder": backbone.is_encoder,
            "preset": source.preset,
            "weights": None if source.preset else source.fingerprint,
            "family": family(experiment),
            "dtype": backbone.dtype,
        },
        "task": dataclasses.asdict(experiment.corpus.task),
        "data": experiment.corpus.digests,
        "parameters": backbone.parameters,
        **{total: sum(record.get(total, 0) for record in done.values()) for total in ("tokens", "flops", "seconds")},
        "stages": list(done),
        "models": {m: {name: model(m, name) for name in experiment.owners(m)} for m in experiment.trained_methods},
        "rivals": {m: rival(m) for m in (*labelling.methods, *experiment.explainers) if m != "train_mean"},
        "guesses": {m: relative(stage.output(GUESSES_FILE)) for m, stage in labelling.prediction_stages.items()},
        "predictions": [
            {"method": method, "annotator": annotator, "split": split, "path": relative(stage.output(PREDICTIONS_FILE))}
            for (method, annotator, split), stage in experiment.prediction_stages.items()
        ],
        "scores": relative(experiment.score_stage.output(SCORES_FILE)),
    }
