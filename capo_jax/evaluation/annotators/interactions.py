"""Do annotators of different kinds read the same features of a text differently?

A linear model of the label on annotator traits, text features and their products.

Shapes: V votes, P terms.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
import scipy.stats
from statsmodels.regression.linear_model import OLS
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.sandwich_covariance import cov_cluster_2groups

from capo_jax import seeds
from capo_jax.evaluation.annotators.votes import Votes
from capo_jax.evaluation.metrics import style
from capo_jax.storage import Record

MIN_ANNOTATORS = 20  # With fewer clusters, clustered errors are too small.
MIN_IN_GROUP = 5
MAX_VOTES = 200_000

_MAX_TRAIT_TERMS = 12
_MAX_OUTCOMES = 10


def interactions(votes: Votes, traits: Mapping[str, Mapping[str, str]]) -> Record:
    """{"terms": [...]}, with "declined" and the reason where nothing can be said."""
    people = pd.DataFrame({i: traits[name] for i, name in enumerate(votes.annotators) if name in traits}).T
    if len(people) < MIN_ANNOTATORS:
        return _declined(f"too few annotators have metadata: {len(people)}, and clustered errors need {MIN_ANNOTATORS}")
    trait_terms = pd.DataFrame(dict(_trait_terms(people))).iloc[:, :_MAX_TRAIT_TERMS]
    if trait_terms.empty:
        return _declined(f"no trait divides the annotators into groups of {MIN_IN_GROUP} or more")
    rows = np.flatnonzero(np.isin(votes.annotator_V, people.index))
    rows = np.sort(seeds.generator("interactions").permutation(rows)[:MAX_VOTES])
    items, item_V = np.unique(votes.item_V[rows], return_inverse=True)
    if len(items) < MIN_ANNOTATORS:
        return _declined(f"too few items: {len(items)}, and clustered errors need {MIN_ANNOTATORS}")

    texts = [" ".join(votes.items[index].inputs.values()) for index in items]
    features = pd.DataFrame([style.features(text, {}) for text in texts], columns=list(style.FEATURES))
    features = features[list(kept := style.features_of(texts))]
    features = _standardized(features.assign(words=np.log1p(features.words)).loc[:, features.nunique() > 1])
    of_text = {("", name): features[name].to_numpy()[item_V] for name in features}
    of_people = {(name, ""): trait_terms[name].loc[votes.annotator_V[rows]].to_numpy() for name in trait_terms}
    products = {(trait, feature): a * b for (trait, _), a in of_people.items() for (_, feature), b in of_text.items()}
    terms = _independent({("", ""): np.ones(len(rows))} | of_text | of_people | products)

    annotator_V, label_V = np.unique(votes.annotator_V[rows], return_inverse=True)[1], votes.label_V[rows]
    commonest = np.argsort(-np.bincount(label_V), kind="stable")[: min(_MAX_OUTCOMES, len(set(label_V)))]
    outcomes = {"label": label_V} if votes.is_scale else {votes.task.labels[k]: label_V == k for k in commonest}
    found = [
        {"outcome": outcome, "trait": trait, "feature": feature, **figures}
        for outcome, y_V in outcomes.items()
        for (trait, feature), figures in zip(
            terms, regress(y_V, np.column_stack(list(terms.values())), item_V, annotator_V), strict=True
        )
        if trait or feature
    ]
    corrected = multipletests([term["p_value"] for term in found], method="holm")[1]
    found = [term | {"p_corrected": float(p)} for term, p in zip(found, corrected, strict=True)]
    return {"terms": found, "notes": style.notes(kept)}


def regress(y_V: np.ndarray, x_VP: np.ndarray, item_V: np.ndarray, annotator_V: np.ndarray) -> list[Record]:
    """Least squares, with errors clustered by item and by annotator.

    The two-way variance can come out too small, even negative, so it is never taken below either one-way variance.
    """
    fit = OLS(y_V.astype(float), x_VP).fit()
    errors_P = np.sqrt(np.max([np.diag(each) for each in cov_cluster_2groups(fit, item_V, annotator_V)], axis=0))
    freedom = min(len(set(item_V)), len(set(annotator_V))) - 1
    p_values = 2 * scipy.stats.t.sf(np.abs(fit.params) / np.maximum(errors_P, 1e-9), freedom)
    figures = np.column_stack([fit.params, errors_P, p_values]).tolist()
    return [dict(zip(("estimate", "error", "p_value"), row, strict=True)) for row in figures]


def _declined(reason: str) -> Record:
    return {"terms": [], "declined": f"No regression of labels on traits: {reason}."}


def _trait_terms(people: pd.DataFrame) -> Iterator[tuple[str, pd.Series]]:
    """A number is standardised. Any other trait gives a term for each large group, against the largest."""
    for trait, values in people.items():
        numbers = pd.to_numeric(values, errors="coerce").replace([np.inf, -np.inf], np.nan)
        if numbers.count() >= 0.9 * values.count() and numbers.nunique() > 2:
            yield str(trait), _standardized(numbers).fillna(0)
        else:
            sizes = values.str.casefold().value_counts().sort_index().sort_values(ascending=False, kind="stable")
            for level in sizes.index[sizes >= MIN_IN_GROUP][1:]:
                member = (values.str.casefold() == level).astype(float)
                yield f"{trait}={level}", member - member.mean()


def _standardized(values: pd.DataFrame) -> pd.DataFrame:
    return (values - values.mean()) / values.std()


def _independent(terms: dict[tuple[str, str], np.ndarray]) -> dict[tuple[str, str], np.ndarray]:
    """Without the terms that earlier ones determine, as nationality may determine country of birth."""
    kept, basis = {}, np.zeros((len(terms["", ""]), 0))
    for name, column in terms.items():
        residual = column - basis @ (basis.T @ column)
        if (norm := np.linalg.norm(residual)) > 1e-6 * np.linalg.norm(column):
            kept[name], basis = column, np.column_stack([basis, residual / norm])
    return kept
