"""The release's settings still name the same cells and stages, so that its work is found and not done again."""

import pytest

from capo_jax.settings.config import make_config
from capo_jax.sweeps.experiment import Experiment
from capo_jax.workdir.folder import Workdir
from capo_jax.workdir.stages import VERSIONS


@pytest.mark.parametrize("config", ["smoke", "smoke_sweep", "quickstart", "every_method"])
def test_cells_and_stages_keep_their_names(config, pins, unpack, monkeypatch):
    """A raised version renames stages on purpose. Nothing else may."""
    unpack("bert")
    for kind, version in pins["stages"]["versions"].items():
        monkeypatch.setitem(VERSIONS, kind, version)
    cells = [cell for name, cell in pins["stages"]["cells"].items() if name.startswith(f"{config}-")]
    assert cells
    planned = Workdir.plan("unused", config, [cell["settings"] for cell in cells])
    assert [cell.id for cell in planned.cells] == [cell["id"] for cell in cells]
    for cell in cells:
        assert {stage.key for stage in Experiment(make_config(cell["settings"])).stages()} == set(cell["keys"])


@pytest.mark.parametrize("kind", ["train", "reference", "features", "classify"])
def test_the_stages_that_train_keep_their_versions(kind, pins):
    assert VERSIONS[kind] == pins["stages"]["versions"][kind]
