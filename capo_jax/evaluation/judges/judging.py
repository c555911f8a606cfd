"""Attribution by a judge who sees examples of each annotator under a letter, and never a name or a method."""

import collections
import dataclasses
import functools
import string
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from capo_jax import seeds
from capo_jax.data.corpus import Item, annotators_of
from capo_jax.errors import CapoError
from capo_jax.evaluation import held_out
from capo_jax.evaluation.statistics import intervals
from capo_jax.storage import Record

# (prompts that start alike, the letters allowed) -> a letter for each prompt, or None for no answer
Judge = Callable[[Sequence[str], Sequence[str]], list[str | None]]


class Trial(NamedTuple):
    """An explanation to attribute. It is empty if the output could not be parsed, and then counts as wrong."""

    method: str
    annotator: str
    item: str
    explanation: str


@dataclasses.dataclass(frozen=True)
class Lineup:
    """Up to `count` explanations by each annotator of `items`."""

    items: Sequence[Item]
    count: int
    seed: int

    @functools.cached_property
    def examples(self) -> dict[str, list[str]]:
        names = annotators_of(self.items)
        if len(names) > len(string.ascii_uppercase):
            raise CapoError(f"A judge can be shown 26 annotators at most, and this data set has {len(names)}.")
        # One order for all, so that where they can, annotators are shown explaining the same items.
        items = [self.items[index] for index in seeds.generator(self.seed, "lineup").permutation(len(self.items))]
        return {name: [item.by(name)[0].explanation for item in items if item.by(name)][: self.count] for name in names}

    def letters(self, turn: int = 0) -> dict[str, str]:
        """From letter to annotator: a shuffled order, rotated by `turn`."""
        names = sorted(self.examples, key=lambda name: seeds.derive(self.seed, "letters", name))
        return dict(zip(string.ascii_uppercase, names[turn:] + names[:turn], strict=False))

    def prompt(self, letters: Mapping[str, str], explanation: str) -> str:
        writers = [
            f"Writer {letter}:\n" + "\n".join(f"- {' '.join(text.split())}" for text in self.examples[name])
            for letter, name in letters.items()
        ]
        question = f"Text: {explanation}\nWhich writer wrote this text? Answer with one letter.\nAnswer: Writer"
        return "\n\n".join(["Each of these writers has a style of their own.", *writers, question])


def line_up(
    splits: held_out.Splits, split: str, trials: Sequence[Trial], count: int, seed: int
) -> tuple[Lineup, list[Trial]]:
    """Examples that no model was trained on, and the trials that are left, none of which shares an item with one.

    Where other items have fewer than `count` examples by someone, up to half of the trials' items make up for it.
    An annotator who still has none is not tried.
    """
    key_of = {item.id: held_out.inputs_key(item) for item in splits[split]}
    tried = {key_of[trial.item] for trial in trials}
    readable = collections.defaultdict(list)
    for item in held_out.untrained_on(splits, split):
        readable[held_out.inputs_key(item)].append(item)

    shown = [item for key, items in readable.items() if key not in tried for item in items]
    counts, least = collections.Counter(name for item in shown for name in annotators_of([item])), len(tried) / 2
    for key in sorted(tried, key=lambda key: seeds.derive(seed, "examples", key)):
        names = annotators_of(readable[key])
        if len(tried) - 1 >= least and any(counts[name] < count for name in names):
            tried.remove(key)
            shown += readable[key]
            counts.update(names)

    left = [trial for trial in trials if key_of[trial.item] in tried and counts[trial.annotator]]
    if len(counts) < 2 or not left:
        raise CapoError(
            f"There are too few held-out explanations to judge {split}. A judge needs examples by two annotators, "
            "which stand nowhere in train, and other items to judge."
        )
    return Lineup(shown, count, seed), left


def ask(judge: Judge, lineup: Lineup, trials: Sequence[Trial]) -> list[str | None]:
    """The annotator that the judge names for each trial.

    The letters rotate from item to item, so a judge who favours one letter favours no annotator.
    """
    items = sorted({trial.item for trial in trials})
    guesses: list[str | None] = [None] * len(trials)
    for turn in range(len(lineup.examples)):
        letters, own_items = lineup.letters(turn), set(items[turn :: len(lineup.examples)])
        asked = [index for index, trial in enumerate(trials) if trial.explanation and trial.item in own_items]
        answers = judge([lineup.prompt(letters, trials[index].explanation) for index in asked], list(letters))
        for index, answer in zip(asked, answers, strict=True):
            guesses[index] = letters.get(answer or "")
    return guesses


def accuracies(trials: Sequence[Trial], guesses: Sequence[str | None]) -> list[Record]:
    """For each method, with a bootstrap interval over items."""
    table = pd.DataFrame(trials, columns=list(Trial._fields))
    table["value"] = [float(guess == trial.annotator) for trial, guess in zip(trials, guesses, strict=True)]
    table["unanswered"] = [guess is None for guess in guesses]
    rows = []
    for method, own in table.groupby("method", sort=False):
        interval = intervals.Bootstrap(own["item"]).mean(own["item"], own["value"]).interval()
        figures = dict(zip(("accuracy", "low", "high"), map(float, interval), strict=True))
        rows.append({"method": method, **figures, "trials": len(own), "unanswered": int(own.unanswered.sum())})
    return rows
