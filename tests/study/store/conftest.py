import gc

import pytest

from tests.study.store.lab import Lab


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """Its sweeps draw no figures, which would take longer than their cells."""
    monkeypatch.setattr("capo_jax.report.page.write_report", lambda results, *_: (results.workdir.root, []))
    gc.freeze()  # Each cell collects garbage, and need not search all that the tests have imported.
    yield Lab(tmp_path)
    gc.unfreeze()
