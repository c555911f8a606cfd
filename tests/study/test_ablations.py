import itertools

from capo_jax import axis, grid
from capo_jax.report import ablations
from tests.study.simulation import simulate, sizes


def test_past_32_settings_only_neighbours_are_compared(tmp_path):
    betas = [n / 100 for n in range(1, 34)]
    cells = grid(sizes("f", 1e6), axis("capo.beta", betas))
    rows = ablations.difference_rows(simulate(tmp_path, cells, lambda settings, _: settings["capo.beta"]))
    expected = itertools.pairwise(f"capo.beta={beta}" for beta in betas)
    assert {(row["minus"], row["setting"]) for row in rows} == set(expected)
