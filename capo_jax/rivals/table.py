"""The rivals' entries of the table of methods. docs/reference/rivals.md describes them."""

import functools
from collections.abc import Iterator

from capo_jax.methods.method import Method
from capo_jax.rivals import ensembles, label_models, losses
from capo_jax.rivals.explainers import Explainer
from capo_jax.rivals.label_models import LabelModel, soft
from capo_jax.rivals.labellers import Ensemble, Labeller, Personal


def _ensembles(members: str, model: LabelModel) -> Iterator[Method]:
    weightings = {f"{each.__name__}_{members}": each for each in (ensembles.uniform, ensembles.top5, ensembles.wel)}
    yield from (Ensemble(name, model, weigh=weigh) for name, weigh in weightings.items())
    others = ("train_mean", *weightings, "soft_ce")
    yield Ensemble(f"edo_{members}", model, weigh=ensembles.edo, has_options=True, baselines=others, claims=others[:2])


METHODS: list[Method] = [
    Labeller("train_mean", baselines=()),
    Labeller("majority_vote", soft("majority_vote", losses.majority_vote)),
    Labeller("soft_ce", soft("soft_ce", losses.soft_ce), claims=("majority_vote",)),
    Labeller("soft_md", soft("soft_md", losses.soft_md)),
    Labeller("soft_bce", label_models.soft_bce),
    Personal("passport_blind", functools.partial(label_models.passport, blind=True)),
    Personal("passport", label_models.passport, baselines=("train_mean", "passport_blind"), claims=("passport_blind",)),
    *_ensembles("random", label_models.random),
    *_ensembles("per_annotator", label_models.per_annotator),
    Explainer("posthoc"),
    Explainer("posthoc_oracle", oracle=True),
    Explainer("prefix_bridge", bridged=True),
    Explainer("prefix_bridge_oracle", bridged=True, oracle=True),
]
