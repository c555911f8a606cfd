"""Does learning from other annotators help, and how does that scale? Pythia on all 11 annotators of `puns`.

The questions were fixed here before any test figure was read. Each is asked at each size, with intervals over people.

1. Does `capo` or `capo_nce` predict a person's held-out text better than both `sft_continued` and `sft_shrunk`? All
   are tuned alike. The measures are `nll`, `personal_bits` and `author_log_loss`, and `nll` decides.
2. At one cost in dev NLL, is CAPO's `attribution` above `sft_matched`'s? How does it stand to the person's own, and
   does the gain change with size?
3. `puns_contrasts` asks whether other people's responses make better contrasts than the model's own samples.
4. How do `sft`'s `nll` and `personal_bits` change with size? `scale_arguments` asks that of the amount of data too.
"""

from capo_jax.configs.ladders import pythias
from capo_jax.configs.studies import BOTH_WAYS, RECIPE
from ml_collections import ConfigDict

from capo_jax import axis, grid, load_config


def get_config() -> ConfigDict:
    data = {"data.source": "puns", "data.per_annotator": 100, "tune.annotators": ("Ann2", "Ann9")}
    return load_config("varierr", RECIPE | data)


def get_sweep() -> list[dict]:
    first = grid(pythias("14m", "31m", "70m", "160m"), BOTH_WAYS)
    return first + grid(axis("seed", [1, 2]), pythias("14m", "31m", "70m"), BOTH_WAYS)
