import functools
import gc
import os
import pathlib
import tempfile

# Before JAX and the others are imported. Subprocesses inherit all of it.
_CACHE = tempfile.TemporaryDirectory(prefix="capo-tests-")
os.environ |= {
    "CAPO_CACHE_DIR": _CACHE.name,
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "JAX_COMPILATION_CACHE_DIR": f"{_CACHE.name}/jax",
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.2",
    "WANDB_ERROR_REPORTING": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "false",
}

gc.set_threshold(100_000)  # As in the `capo` command.

import jax  # noqa: E402
import pytest  # noqa: E402

from capo_jax.console import log, warn_once  # noqa: E402
from capo_jax.data import demo  # noqa: E402
from capo_jax.models.tokenizer import train_tokenizer  # noqa: E402
from tests import support  # noqa: E402
from tests.study.store.lab import Lab  # noqa: E402


@pytest.fixture(scope="session")
def tokenizer():
    items = list(demo.generate_items("train"))[:50]
    texts = [demo.TASK.prompt(item.inputs) for item in items]
    texts += [demo.TASK.response(a.label, a.explanation) for item in items for a in item.annotations]
    return train_tokenizer(texts, support.VOCABULARY)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory, tokenizer):
    """From a kind in `transformers_reference.TINY` to a folder that transformers wrote."""
    from third_party import transformers_reference

    @functools.cache
    def folder(kind):
        path = tmp_path_factory.mktemp(kind)
        transformers_reference.write_tiny_model(kind, path, support.VOCABULARY)
        tokenizer.save_pretrained(path)
        return path

    return folder


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory, tiny_model):
    """(work directory, arguments of `capo run`, its output) for a run that nothing disturbed. Do not change it."""
    workdir = tmp_path_factory.mktemp("finished")
    arguments = support.run_arguments(tiny_model("llama"))
    return workdir, arguments, support.capo(*arguments, "--workdir", workdir).stdout


@pytest.fixture(scope="session")
def public_data():
    if not os.environ.get("CAPO_DATA_DIR"):
        pytest.skip("CAPO_DATA_DIR does not name a copy of the public data")
    return pathlib.Path(os.environ["CAPO_DATA_DIR"])


@pytest.fixture(scope="module", autouse=True)
def _programs_are_freed():
    """Those of the whole suite would take more memory mappings than Linux allows one process."""
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True)
def _logs_reach_caplog():
    """`cli.main` gives the logger a handler of its own, and some warnings come once in a process."""
    yield
    warn_once.cache_clear()
    log.handlers, log.propagate = [], True


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """Its sweeps draw no figures, which would take longer than their cells."""
    monkeypatch.setattr("capo_jax.report.page.write_report", lambda results, *_, **__: (results.workdir.root, [], []))
    gc.freeze()  # A sweep collects garbage, and need not search all that the tests have imported.
    yield Lab(tmp_path)
    gc.unfreeze()
