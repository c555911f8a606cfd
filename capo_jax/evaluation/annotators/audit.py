"""The quality of a corpus's annotators. It reports, and removes nobody."""

import numpy as np
import scipy.stats

from capo_jax.data.corpus import Corpus, removal_warning
from capo_jax.evaluation.annotators import fixed_response
from capo_jax.evaluation.annotators.consistency import self_consistency
from capo_jax.evaluation.annotators.interactions import interactions
from capo_jax.evaluation.annotators.votes import Votes
from capo_jax.storage import Record

_REMOVED_SHARES = (0, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5)


def audit(corpus: Corpus) -> Record:
    votes = Votes.of(corpus)
    verdicts, kappas_A = fixed_response.judge(votes), votes.kappas()
    # The worst first. NaN sorts last: one who shares no item is not suspect.
    rankings = {
        "fixed_response": np.lexsort(([-v.score for v in verdicts], [not v.is_fixed for v in verdicts])),
        "kappa": np.argsort(kappas_A, kind="stable"),
    }
    kappa_ranks = rankings["kappa"].argsort() + 1
    annotators = {
        votes.annotators[index]: {
            "items": len(votes.by_annotator[index]),
            "top_label_share": float(np.bincount(own := votes.label_V[votes.by_annotator[index]]).max() / len(own)),
            "fixed_response_score": verdicts[index].score,
            "kappa": float(kappas_A[index]),
            "kappa_rank": int(kappa_ranks[index]),
        }
        for index in rankings["fixed_response"]
    }
    flagged = [name for name, verdict in zip(votes.annotators, verdicts, strict=True) if verdict.is_fixed]
    return {
        "source": corpus.name,
        "fixed_response": flagged,
        "annotators": annotators,
        "removal": {name: removal_curve(votes, ranking) for name, ranking in rankings.items()},
        "self_consistency": self_consistency(corpus.task, votes.items),
        "interactions": interactions(votes, corpus.traits),
        "warnings": [*corpus.notes.get("warnings", []), *removal_warning(len(flagged), len(annotators))],
    }


def removal_curve(votes: Votes, ranking: np.ndarray) -> list[Record]:
    """What removing the first of `ranking` does to the items' label distributions."""

    def shares(counts_IK: np.ndarray) -> np.ndarray:
        return counts_IK / counts_IK.sum(axis=1, keepdims=True)

    before_IK, curve = shares(votes.counts()), []
    for count in sorted({int(share * len(ranking)) for share in _REMOVED_SHARES}):
        counts_IK = votes.counts(~np.isin(votes.annotator_V, ranking[:count]))
        left_I = counts_IK.any(axis=1)
        after_IK = shares(counts_IK[left_I])
        curve.append(
            {
                "removed": count,
                "share": count / len(ranking),
                "distortion": float(np.abs(after_IK - before_IK[left_I]).sum(axis=1).mean() / 2),
                "entropy": float(scipy.stats.entropy(after_IK, axis=1).mean()),
                "items_lost": int((~left_I).sum()),
            }
        )
    return curve
