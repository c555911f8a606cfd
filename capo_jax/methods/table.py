"""The table of methods. docs/method.md and docs/rivals.md describe them."""

from collections.abc import Iterator, Sequence

from capo_jax.evaluation import baselines
from capo_jax.evaluation.item_scores import HUMAN
from capo_jax.methods.decoder.adapted import ADAPTED, UNADAPTED, Newcomer
from capo_jax.methods.decoder.matched import Extrapolated, Sharpened
from capo_jax.methods.decoder.prompted import Prompted, few_shot
from capo_jax.methods.decoder.shared import SHARED, SHARED_CAPO
from capo_jax.methods.decoder.trained import CAPO, CONTROL, POOLED, SFT, Trained
from capo_jax.methods.method import Method
from capo_jax.methods.rivals import label_models
from capo_jax.methods.rivals.explainers import Explainer
from capo_jax.methods.rivals.label_models import PASSPORT, LabelModel
from capo_jax.methods.rivals.labellers import Ensemble, Labeller, Personal
from capo_jax.methods.rules import Rule
from capo_jax.rivals import ensembles, losses
from capo_jax.settings.config import Reads, section

_FEW_SHOT = Reads(few_shot=section("few_shot", "examples", "selection"))
_EDO = Reads("edo.balanced", options=section("edo", "sign", "coefficient", "l2", "calibration") | {"seed": "seed"})
_SANITY = "capo_shuffled is a sanity check. Beating it is no evidence of a gain."


def _ensembles(model: LabelModel) -> Iterator[Method]:
    weightings = {f"{each.__name__}_{model.name}": each for each in (ensembles.uniform, ensembles.top5, ensembles.wel)}
    yield from (Ensemble(name, model, weigh=weigh) for name, weigh in weightings.items())
    others = ("train_mean", *weightings, "soft_ce")
    yield Ensemble(f"edo_{model.name}", model, weigh=ensembles.edo, reads=_EDO, baselines=others, claims=others[:2])


_ALL: list[Method] = [
    Rule("majority", baselines.majority, explains=False),
    Rule("retrieval", baselines.retrieval),
    Prompted("zero_shot", lambda history, items, _: baselines.zero_shot(history, items)),
    Prompted("few_shot", few_shot, shows_examples=True, reads=_FEW_SHOT),
    Prompted("profile", lambda history, items, _: baselines.profile(history, items), counts_words=True),
    POOLED,
    SFT,
    CONTROL,
    CAPO,
    Sharpened("sft_matched", CONTROL, CAPO, title="the control at the temperature that gives it CAPO's dev NLL"),
    Extrapolated("sft_extrapolated", SFT, CAPO, title="SFT pushed away from the others until it has CAPO's dev NLL"),
    Trained("capo_shuffled", start=SFT, prefers=True, shuffled=True, caveat=_SANITY),
    SHARED,
    SHARED_CAPO,
    Newcomer("adapted_pooled", known=POOLED, baselines=("sft_pooled", "sft")),
    Newcomer("adapted_shared", known=SHARED, baselines=("sft_shared", "sft", "adapted_pooled")),
    UNADAPTED,
    ADAPTED,
    Labeller("train_mean", baselines=()),
    Labeller("majority_vote", LabelModel("majority_vote", losses.majority_vote)),
    Labeller("soft_ce", LabelModel("soft_ce"), claims=("majority_vote",)),
    Labeller("soft_md", LabelModel("soft_md", losses.soft_md)),
    Labeller("soft_bce", label_models.SigmoidModel("soft_bce", losses.soft_bce)),
    Personal("passport_blind", label_models.PassportModel("passport_blind", blind=True)),
    Personal("passport", PASSPORT, baselines=("train_mean", "passport_blind"), claims=("passport_blind",)),
    *_ensembles(label_models.RandomMembers("random")),
    *_ensembles(label_models.AnnotatorMembers("per_annotator")),
    Explainer("posthoc"),
    Explainer("posthoc_oracle", oracle=True),
    Explainer("prefix_bridge", bridged=True),
    Explainer("prefix_bridge_oracle", bridged=True, oracle=True),
]
METHODS = {method.name: method for method in _ALL}


def claims(names: Sequence[str]) -> list[tuple[str, str]]:
    """(method, control), among the methods that ran, the fairest control first."""
    return [(name, control) for name in names for control in METHODS[name].controls if control in names]


def headline_pairs(names: Sequence[str]) -> list[tuple[str, str]]:
    """Each method with the first of its controls, or else of its baselines, that ran."""
    others = {name: [o for o in (*METHODS[name].controls, *METHODS[name].baselines) if o in names] for name in names}
    return [(name, own[0]) for name, own in others.items() if own]


def compared(names: Sequence[str]) -> Iterator[tuple[str, str]]:
    """(method, baseline), among the methods that ran."""
    for method in sorted((METHODS[name] for name in names), key=lambda method: not method.controls):
        others = [name for name in names if method.controls or name in method.baselines]
        others.sort(key=lambda name: (*method.controls, name).index(name))
        yield from ((method.name, other) for other in (*others, HUMAN) if other != method.name)
