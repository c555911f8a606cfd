"""Which steps a setting reaches, and what each method is given to learn from."""

import dataclasses

import numpy as np
import pytest

from capo_jax import load_config, run
from capo_jax.compute.forecast import context_of
from capo_jax.data.builders import load_corpus
from capo_jax.errors import CapoError
from capo_jax.methods.experiment import Experiment, validate
from capo_jax.methods.inputs import Inputs
from capo_jax.methods.table import METHODS as TABLE
from capo_jax.settings import config as configs
from capo_jax.training import costs
from tests import support

METHODS = ("sft", "sft_continued", "capo")


def experiment(**settings):
    return support.experiment(load_config(support.LEAN, {"methods": METHODS, "data.annotators": ["Ann1"], **settings}))


@pytest.mark.parametrize(
    ("settings", "redone"),
    [
        ({"model.remat": True, "batch.microbatches": 2, "batch.adapters": 1, "mesh.data": 1}, set()),
        ({"model.attention": "fused"}, set()),
        ({"train.checkpoint_every": 1, "wandb.mode": "online", "capo.tolerance": 2, "model.dtype": "float32"}, set()),
        ({"train.eval_every": 1, "report.select": "nll"}, set()),
        ({"eval.samples": 3}, {"predict", "score"}),
        ({"capo.beta": 0.2}, {"capo", "predict", "score"}),
        ({"sft_continued.learning_rate": 0.1}, {"sft_continued", "predict", "score"}),
        ({"capo.contrast": "near"}, {"capo", "sft_continued", "predict", "score"}),
        *(
            ({key: value}, {*METHODS, "reference", "predict", "score"})
            for key, value in [
                ("seed", 1),
                ("model.dtype", "bfloat16"),
                ("model.name", "llama-nano"),
                ("batch.rows", 2),
                ("lora.alpha", 1),
                ("optimizer.clip_norm", 2),
                ("data.train_fraction", 0.5),
                ("data.per_annotator", 5),
                ("data.max_response_tokens", 20),
            ]
        ),
    ],
)
def test_a_setting_redoes_just_the_steps_that_read_it(settings, redone):
    assert support.redone(experiment(), experiment(**settings)) == redone


def test_curves_are_decoded_only_for_the_methods_that_are_named():
    every, one = (experiment(**{"eval.temperatures": 0.5, "eval.curves": names}) for names in ((), "capo"))
    points = [(step.temperature, step.method) for step in one.scores if hasattr(step, "temperature")]
    assert points == [(0.5, "capo"), (1, "capo")]
    assert set(experiment().steps) < set(one.steps) < set(every.steps)
    assert [step.role for step in one.steps if step.title == "predict"][-1] == "capo on dev at 0.5"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eval.curves": "capo"}, "eval.temperatures must give the points"),
        ({"eval.curves": "sft_matched", "eval.temperatures": 0.5}, "names sft_matched.*can have one: capo"),
        ({"eval.curves": ("sft", "capo"), "eval.temperatures": 0.5}, r"names sft\. "),
    ],
)
def test_a_curve_that_cannot_be_drawn_is_refused(settings, message):
    with pytest.raises(CapoError, match=message):
        validate(load_config(support.LEAN, {"methods": ("sft_matched", "capo"), **settings}))


def test_a_new_key_renames_no_step_and_a_changed_default_renames_those_that_read_it(monkeypatch):
    before = experiment()
    assert before.steps
    for section in ("lora", "optimizer", "capo", "sft"):
        monkeypatch.setitem(configs.DEFAULTS, f"{section}.new", 1)
    assert support.redone(before, experiment()) == set()
    monkeypatch.setitem(configs.DEFAULTS, "optimizer.schedule", "cosine")
    assert support.redone(before, experiment()) == {*METHODS, "reference", "predict", "score"}


# Keys whose value is a choice. Any other number is doubled.
OTHER_VALUES = {
    "capo.loss": "ipo",
    "capo.contrast": "any",
    "few_shot.selection": "nearest",
    "edo.sign": "keep",
    "edo.calibration": "brier",
    "eval.splits": ("test",),
    "model.dtype": "bfloat16",
    "sft.init": "pooled",
    "train.keep": "best",
    "optimizer.schedule": "cosine",
    "lora.targets": ("q_proj",),
    "eval.temperatures": (0.5,),
    "encoder.pair": True,
    "fairness.swaps": "",
    "data.min_annotations": 5,
    "data.order": "explanation_first",
    "capo.reference": "pooled",
    "capo.contrast_source": "both",
}
NEEDED_BESIDE = {
    "eval.per_annotator": {"eval.max_items": 0},
    "capo.samples": {"capo.contrast_source": "both"},
    "simpo.margin": {"capo.loss": "simpo"},
    "token_dpo.decay": {"capo.loss": "token_dpo"},
    "data.order": {"methods": ("sft",), "fairness.swaps": ""},
}


def test_every_key_that_can_change_a_result_is_read_by_some_step(tiny_model, tmp_path):
    (tmp_path / "swaps").write_text("soup,cake")
    methods = tuple(name for name in TABLE if name not in ("adapted", "unadapted"))
    base = {"methods": methods, "encoder.name": str(tiny_model("bert")), "capo.contrast": "near"}
    base |= {"fairness.swaps": str(tmp_path / "swaps"), "data.annotators": ("Ann1", "Ann2")}
    first = experiment(**base, **{"data.max_items": 4, "eval.max_items": 1, "edo.members": 1, "few_shot.examples": 1})
    keys, settings = set(first.steps), configs.flatten(first.config)
    numbers = {k: 2 * v or 1 for k, v in configs.result_settings(settings).items() if type(v) in (int, float)}
    changes = {k: v for k, v in numbers.items() if not k.startswith(("data.", "tune."))} | {"prefix_bridge.joint": True}

    def steps(own):
        return set(Experiment(Inputs(configs.make_config(settings | own), first.inputs.library)).steps)

    for key, value in (changes | OTHER_VALUES).items():
        beside = NEEDED_BESIDE.get(key, {})
        assert steps(beside | {key: value}) != (steps(beside) if beside else keys), key


def test_majority_alone_needs_no_weights_and_no_tokenizer(tiny_model, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny_model("llama") / "config.json").read_bytes())
    settings = {"methods": "majority", "model.name": str(tmp_path), "wandb.mode": "disabled"}
    assert "label_accuracy" in set(run(load_config(support.LEAN, settings), tmp_path / "run").metric)


def test_an_annotators_steps_do_not_depend_on_who_else_is_a_target():
    alone, all_four = experiment(), experiment(**{"data.annotators": []})
    assert set(alone.own_steps) < set(all_four.steps)


def stream(own, method, owner="Ann1"):
    step = TABLE[method].step(own.inputs, owner)
    return step.optimizer.stream(step.rows(context_of(own)))


def targets(row):
    return [
        [int(row.tokens[key]) for key in range(last + 1) if last < row.reach[key]] for last in row.last[row.is_target]
    ]


@pytest.mark.parametrize("contrast", ["any", "different_label"])
def test_the_control_has_capos_targets_and_schedule_at_every_step(contrast):
    both = experiment(**{"capo.contrast": contrast, "capo.epochs": 1.5, "batch.rows": 2})
    capo, control = (stream(both, method) for method in ("capo", "sft_continued"))
    assert capo.steps == control.steps > 10
    assert TABLE["capo"].schedule(both.config) == TABLE["sft_continued"].schedule(both.config)
    for step in range(capo.steps):
        assert list(map(targets, capo.step_rows(step))) == list(map(targets, control.step_rows(step)))
    assert costs.measure(control.rows).pairs == 0 < costs.measure(capo.rows).pairs


def test_pooled_and_shuffled_methods_see_what_they_should():
    def seen(method, annotator):
        return {tuple(target) for row in stream(experiment(), method, annotator).rows for target in targets(row)}

    everyone, own, shuffled = seen("sft_pooled", "all"), seen("capo", "Ann1"), seen("capo_shuffled", "Ann1")
    assert own == seen("sft", "Ann1")
    assert own | shuffled < everyone
    assert len(own & shuffled) / len(own) == pytest.approx(0.25, abs=0.15)


def test_the_control_counts_no_cut_in_the_contrasts_that_it_never_sees():
    cut = experiment(**{"data.max_response_tokens": 12})
    sft, control, capo = (TABLE[name].step(cut.inputs, "Ann1").counts(context_of(cut)) for name in METHODS)
    assert 0 < sft["responses_cut"] == control["responses_cut"] < capo["responses_cut"]


def test_a_method_with_no_pair_is_refused():
    corpus = load_corpus("demo")
    items = tuple(item for item in corpus.splits["train"] if len({a.label for a in item.annotations}) == 1)
    config = load_config(support.LEAN, {"capo.contrast": "different_label"})
    agreed = support.experiment(config, dataclasses.replace(corpus, splits={**corpus.splits, "train": items}))
    with pytest.raises(CapoError, match=r"leaves Ann1.* with no preference pair"):
        agreed.check()


def test_a_worked_count_of_flops():
    policy = experiment(**{"model.name": "llama-nano", "lora.rank": 2}).subject.policy
    linear = 2 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 96)
    lora = 2 * 2 * (2 * 64 + 2 * 48 + 3 * 128)
    forward = np.array([2 * linear * 10 + 2 * 512 * 32 * 4, 2 * lora * 10, 4 * 2 * 32 * 55])
    work = costs.Work(tokens=10, by_position=(1,) * 10, scored=4)
    assert costs.flops(policy, work, training=False) == forward.sum()
    assert costs.flops(policy, work) == forward @ [2, 3, 3]
