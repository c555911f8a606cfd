"""Checks the learning rates of Pythia's recipe at other sizes, on dev alone. Above 31M only Ann1 is trained.

The rule was written before any of it ran.

1. At each size SFT takes the rate with the lowest dev NLL, and then so does the control.
2. CAPO keeps the rate chosen at 31M, unless another's gain in `attribution` over `sft_matched` lies above the 95%
   interval of that one's gain, and it is not detectably worse than `sft_matched` in `energy_score`.
3. A size that was not checked takes the rates of the checked one that is nearest in log size.

70M lies midway between 31M and 160M, so its SFT tries the rate of each, and it follows the one that wins.
"""

from ml_collections import ConfigDict

from capo_jax import axis, grid, load_config

SMALL = {"model.name": "EleutherAI/pythia-14m"}
MIDDLE = {"model.name": "EleutherAI/pythia-70m", "data.annotators": ("Ann1",)}
LARGE = {"model.name": "EleutherAI/pythia-160m", "data.annotators": ("Ann1",)}


def get_config() -> ConfigDict:
    return load_config("pythia_recipe", {"capo.loss": "softmax"})


def get_sweep() -> list[dict]:
    sft = grid([SMALL, LARGE], [{"methods": ("sft",)}], axis("sft.learning_rate", [2e-4, 5e-4, 1.5e-3]))
    beyond_the_edge = LARGE | {"methods": ("sft",), "sft.learning_rate": 8e-5}
    small, large = _after_sft(SMALL, control=3e-5), _after_sft(LARGE | {"sft.learning_rate": 2e-4}, control=1e-4)
    midway = grid([MIDDLE | {"methods": ("sft",)}], axis("sft.learning_rate", [2e-4, 5e-4]))
    return [*sft, beyond_the_edge, *small, *large, *midway]


def _after_sft(size: dict, control: float) -> list[dict]:
    """CAPO is compared with the `control` rate that the first step chose."""
    controls = grid([{"methods": ("sft_continued",)}], axis("sft_continued.learning_rate", [3e-5, 1e-4]))
    compared = {"methods": ("sft_matched", "capo"), "sft_continued.learning_rate": control}
    return grid([size], controls + grid([compared], axis("capo.learning_rate", [1e-5, 3e-5, 1e-4])))
