"""What an edit to the code redoes. The package is edited in a copy, which a new process imports."""

import importlib
import json
import os
import pathlib
import shutil
import subprocess
import sys

import pytest

import capo_jax
from capo_jax.errors import CapoError
from capo_jax.settings import registry
from capo_jax.steps import code
from tests import support

ROOT = pathlib.Path(capo_jax.__file__).parents[1]
METHODS = ("sft", "sft_continued", "capo")
TRAINING = {*METHODS, "reference"}
PAIRWISE = "training/losses.py", "-jax.nn.log_sigmoid(", "-2 * jax.nn.log_sigmoid("


def experiment(**settings):
    return support.experiment(capo_jax.load_config(support.LEAN, {"methods": METHODS, "data.max_items": 4, **settings}))


@pytest.fixture
def edited(monkeypatch):
    """Changes the text from which names are made, as if this process had started after the edit."""

    def edit(path, old, new):
        module = "capo_jax." + path.removesuffix(".py").replace("/", ".")
        assert old.encode() in code._SOURCES[module]
        monkeypatch.setitem(code._SOURCES, module, code._SOURCES[module].replace(old.encode(), new.encode(), 1))
        forget()

    def forget():
        code.reached.cache_clear()
        code._definitions.cache_clear()
        code._resolve.cache_clear()

    yield edit
    forget()


@pytest.mark.parametrize(
    ("edit", "redone"),
    [
        (PAIRWISE, {"capo", "predict", "score"}),
        (("training/losses.py", "1 / (2 * beta)", "1 / beta"), set()),  # IPO is not in use.
        (("training/optimizers.py", "optax.adam(", "optax.nadam("), {*TRAINING, "predict", "score"}),
        (("training/head.py", "token_logprobs.defvjp(", "token_logprobs.defvjps("), {*TRAINING, "predict", "score"}),
        (("models/families/llama.py", "nn.silu", "nn.gelu"), {*TRAINING, "predict", "score"}),
        (("models/families/gpt_neo.py", "gelu", "relu"), set()),
        (("data/packing.py", "key=lambda i: -groups", "key=lambda i: groups"), {*TRAINING, "predict", "score"}),
        (("data/tasks.py", 'f"Label: {label}', 'f"Answer: {label}'), {*TRAINING, "predict", "score"}),
        (("models/sampling.py", "import jax\n", "import jax\n\njax.config.update('a', 1)\n"), {"predict", "score"}),
        (("evaluation/metrics/table.py", "float(np.mean(", "float(np.median("), {"score"}),
        (("training/optimizers.py", "# The adapter's step.", "# A new remark.\n\n"), set()),
        (("training/step.py", '"""One adapter\'s update,', '"""Another docstring.'), set()),
        (("data/packing.py", "A prompt with {len", "One prompt with {len"), set()),  # The text of an error.
        (("methods/backbone.py", '"Loading %s"', '"Reading %s"'), set()),
        (("report/page.py", "Scaling report", "Report"), set()),
        (("cli/runs.py", "would drop cell", "drops cell"), set()),
        (("console.py", "_NAMES_SHOWN = ", "_NAMES_SHOWN = 1 + "), set()),
    ],
)
def test_an_edit_to_the_package_redoes_the_steps_that_can_reach_it(edit, redone, edited):
    before = experiment()
    assert before.steps
    edited(*edit)
    assert support.redone(before, experiment()) == redone


def test_every_function_that_training_calls_is_part_of_its_name(tmp_path):
    """By a profile of the real thing, so that no way of calling can hide from the syntax trees."""
    called, package = set(), str(ROOT / "capo_jax")

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(package):
            called.add((frame.f_globals["__name__"], frame.f_code.co_qualname))

    from capo_jax.methods.decoder.train import Train

    def watched(attempts, context, run=Train.run):
        steps.append(attempts[0].step)
        sys.setprofile(note)
        try:
            return list(run(attempts, context))
        finally:
            sys.setprofile(None)

    steps, settings = [], {"methods": "capo", "data.max_items": 2, "data.annotators": "Ann1", "sft.epochs": 1}
    settings |= {"model.name": "gpt-neo-nano", "lora.rank": 3, "wandb.mode": "disabled", "eval.samples": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Train, "run", watched)
        capo_jax.run(capo_jax.load_config(support.LEAN, settings), tmp_path)
    named = set().union(*(code.definitions_reached(step.roots) for step in steps))
    whole = {(module, name) for module, name, _ in named if len(code._definitions(module, name)) == 1}
    missed = set()
    for module, qualified in called:
        name, method, *_ = *qualified.split("."), ""
        is_named = (module, name) in whole or (module, name, "" if method.startswith("__") else method) in named
        is_elsewhere = module.startswith(("capo_jax.sweeps", "capo_jax.workdir")) or name in ("_", "<lambda>")
        is_only_logged = qualified == "Source.title"
        if code._is_followed(module) and not (is_named or is_elsewhere or is_only_logged):
            missed.add((module, qualified))
    assert len(called) > 100 and not missed


LOSS = """
import capo_jax
{top}

@capo_jax.register("loss", "mine")
def mine(target, contrast, valid, beta):
    {inside}
    return {call}(target.reward - contrast.reward).sum(axis=-1)
"""
MARGINS = '''
SCALE = 1.0

class Hinge:
    """{remark}"""

    def __call__(self, gap):
        return abs({margin} - gap)

def hinge(gap):
    # {remark}
    return SCALE * Hinge()(gap)

def unused():
    return "{remark}"
'''


@pytest.mark.parametrize(
    ("top", "inside", "call"),
    [
        ("import lab.margins", "", "lab.margins.hinge"),
        ("from lab.margins import hinge", "", "hinge"),
        ("", "from lab import margins", "margins.hinge"),
    ],
)
def test_an_edit_to_a_module_that_a_registered_loss_imports_redoes_capo_alone(top, inside, call, tmp_path, monkeypatch):
    def after(margin, remark="", scale="1.0"):
        (tmp_path / "lab/margins.py").write_text(MARGINS.format(margin=margin, remark=remark).replace("1.0", scale))
        for name in "lab", "lab.margins":
            monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()
        exec(LOSS.format(top=top, inside=inside, call=call), {"__name__": "mine"})
        found = experiment(**{"capo.loss": "mine"})
        assert found.steps
        return found

    (tmp_path / "lab").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(registry, "_registered", {})
    before = after(1)
    assert support.redone(before, after(1, remark="Only words.")) == set()
    assert (
        support.redone(before, after(2))
        == support.redone(before, after(1, scale="3.0"))
        == {"capo", "predict", "score"}
    )


def test_a_file_that_was_edited_after_the_import_is_refused_unless_only_its_words_changed(edited):
    assert experiment().steps
    edited("training/optimizers.py", "# The adapter's step.", "# A remark.")
    code.check_unedited(under_way := set())
    edited(*PAIRWISE)
    code.check_unedited(under_way)  # A sweep that had loaded it goes on.
    with pytest.raises(CapoError, match=r"losses\.py was edited after Python loaded capo_jax"):
        code.check_unedited(set())


@pytest.mark.full
def test_a_run_says_what_an_edit_redoes_and_keeps_the_old_steps_until_clean(finished_run, tmp_path):
    workdir, arguments = shutil.copytree(finished_run[0], tmp_path / "run"), finished_run[1]
    shutil.copytree(ROOT / "capo_jax", tmp_path / "capo_jax", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(ROOT / "configs", tmp_path / "capo_jax/configs")
    path, old, new = PAIRWISE
    (tmp_path / "capo_jax" / path).write_text((ROOT / "capo_jax" / path).read_text().replace(old, new))
    before = set(os.listdir(workdir / "stages"))
    said = support.capo(*arguments, "--workdir", workdir, cwd=tmp_path).stderr
    assert "Redoing capo for Ann1, Ann2: the code in training/losses.py changed." in said
    assert "Redoing capo on dev for Ann1, Ann2: it follows capo." in said and "Redoing sft" not in said
    after = set(os.listdir(workdir / "stages"))
    assert after > before and {name.partition("-")[0] for name in after - before} == {"capo", "predict", "score"}
    (cell,) = json.loads(support.capo("status", workdir, "--json").stdout)
    assert (cell["cell"], cell["state"]) == (0, "done")
    assert (workdir / "results.csv").read_text() != (finished_run[0] / "results.csv").read_text()
    support.capo("clean", workdir, "--yes")
    assert len(os.listdir(workdir / "stages")) == len(before)


def test_the_core_runs_without_the_rivals_and_the_inspection():
    program = """
import sys, capo_jax.cli
capo_jax.cli.main(["sweep", "--config=smoke", "--config.data.max_items=4", "--dry-run"])
import capo_jax.sweeps.sweeps, capo_jax.report.page, capo_jax.use.runs
assert not [name for name in sys.modules if name.startswith(("capo_jax.rivals", "capo_jax.inspection"))]
"""
    assert (
        "together" in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    )
