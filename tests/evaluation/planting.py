"""Plants simulated spammers and dissenters among a binary corpus's annotators, and sees what the audit makes of them.

python -m tests.evaluation.planting
"""

import collections
import dataclasses

import numpy as np

from capo_jax.console import print_table
from capo_jax.data.builders import load_corpus
from capo_jax.evaluation.annotators import fixed_response
from capo_jax.evaluation.annotators.votes import Votes

# (the annotator's own label, the item's text, a random generator) -> the label that they give now
SPAMMERS = {
    "always 0": lambda label, text, rng: "0",
    "always 1": lambda label, text, rng: "1",
    "1 nine times in ten": lambda label, text, rng: str(int(rng.random() < 0.9)),
    "coin": lambda label, text, rng: str(rng.integers(2)),
}
DISSENTERS = {
    "opposite": lambda label, text, rng: str(1 - int(label)),
    "strict": lambda label, text, rng: str(int(label == "1" or "!" in text or "?" in text)),
    "own rule": lambda label, text, rng: str(int("the" in text.lower().split())),
}


def plant(corpus, seed, each=5, min_items=50):
    """The corpus with some annotators' labels replaced, and the kind of each of those."""
    rng = np.random.default_rng(seed)
    counts = collections.Counter(a.annotator for items in corpus.splits.values() for i in items for a in i.annotations)
    busy = rng.permutation(sorted(name for name, count in counts.items() if count >= min_items)).tolist()
    rules = SPAMMERS | DISSENTERS
    kinds = dict(zip(busy, list(rules) * each, strict=False))

    def changed(item):
        text = " ".join(item.inputs.values())
        own = [
            a._replace(label=rules[kinds[a.annotator]](a.label, text, rng)) if a.annotator in kinds else a
            for a in item.annotations
        ]
        return item._replace(annotations=tuple(own))

    splits = {split: tuple(map(changed, items)) for split, items in corpus.splits.items()}
    return dataclasses.replace(corpus, splits=splits), kinds


def removed(corpus, seed, min_items=50):
    """How many of each kind the audit flags, and a filter of kappa below 0.1 on annotators with enough items."""
    planted, kinds = plant(corpus, seed, min_items=min_items)
    votes = Votes.of(planted)
    is_low = [
        kappa < 0.1 and len(own) >= min_items for kappa, own in zip(votes.kappas(), votes.by_annotator, strict=True)
    ]
    filters = {"audit": [verdict.is_fixed for verdict in fixed_response.judge(votes)], "kappa": is_low}
    return {
        name: collections.Counter(
            kinds.get(who, "unchanged") for who, out in zip(votes.annotators, own, strict=True) if out
        )
        for name, own in filters.items()
    }


if __name__ == "__main__":
    runs = [removed(load_corpus("md-agreement"), seed) for seed in range(10, 15)]
    rows = []
    for name in ("audit", "kappa"):
        total = sum((run[name] for run in runs), collections.Counter())
        found = sum(total[kind] for kind in SPAMMERS)
        figures = f"{found / total.total():.2f}", f"{found / (25 * len(SPAMMERS)):.2f}"
        rows.append([name, *figures, *(total[kind] for kind in (*SPAMMERS, *DISSENTERS, "unchanged"))])
    print_table(["filter", "precision", "recall", *SPAMMERS, *DISSENTERS, "unchanged"], rows)
