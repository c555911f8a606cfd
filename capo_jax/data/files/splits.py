"""Splits: the one that a name tells, and a seeded one for items that were given none."""

import collections
import re

from capo_jax import seeds
from capo_jax.data.corpus import SPLITS, Item, text_key

SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_NAMES |= dict.fromkeys(["dev", "development", "val", "valid", "validation"], "dev")

_HELD_OUT_SHARE = 0.1


def split_in(name: str) -> str:
    """The split that a file's or a sheet's name tells, or nothing."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    return next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), "")


def without_split(name: str) -> str:
    """Of "kim_train", "kim"."""
    return re.sub(rf"(?i)(^|[\W_]+)({'|'.join(SPLIT_NAMES)})(?=$|[\W_])", "", name).strip(" _-.")


def seeded_split(items: tuple[Item, ...], seed: int) -> dict[str, tuple[Item, ...]]:
    """A tenth each for test and dev, whatever the order of rows. Items that share their main text stay together."""
    main = max(items[0].inputs, key=lambda name: (sum(len(item.inputs[name]) for item in items), name))
    keys = [text_key([item.inputs[main]]) for item in items]
    if len(set(keys)) < min(len(items) / 2, 1 / _HELD_OUT_SHARE):  # A few passages, each with many questions.
        keys = [text_key(item.inputs.values()) for item in items]
    sizes, chosen = collections.Counter(keys), {}
    order = sorted(sizes, key=lambda key: (seeds.derive(seed, "split", key), key))
    for split in ("dev", "test"):
        count = 0
        while count < round(max(1, _HELD_OUT_SHARE * len(items))) and len(order) > 1:
            chosen[key := order.pop()] = split
            count += sizes[key]
    return {
        split: tuple(item for item, key in zip(items, keys, strict=True) if chosen.get(key, "train") == split)
        for split in SPLITS
    }
