"""Which stages a setting reaches, and what each method is given to learn from."""

import dataclasses

import numpy as np
import pytest

from capo_jax import load_config, run
from capo_jax.errors import CapoError
from capo_jax.methods.table import METHODS as TABLE
from capo_jax.models.architecture import Architecture
from capo_jax.settings import config as configs
from capo_jax.sweeps.experiment import Experiment, validate
from capo_jax.training import costs

METHODS = ("sft", "sft_continued", "capo")


def experiment(**settings):
    return Experiment(load_config("smoke", {"methods": METHODS, "data.annotators": ["Ann1"], **settings}))


@pytest.mark.parametrize(
    ("settings", "redone"),
    [
        ({"model.remat": True, "batch.microbatches": 2, "batch.adapters": 1, "mesh.data": 1}, set()),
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
def test_a_setting_redoes_just_the_stages_that_read_it(settings, redone):
    before = {stage.key for stage in experiment().stages()}
    assert {stage.name for stage in experiment(**settings).stages() if stage.key not in before} == redone


def test_curves_are_decoded_only_for_the_methods_that_are_named():
    every, one = (experiment(**{"eval.temperatures": 0.5, "eval.curves": names}) for names in ((), "capo"))
    assert [(temperature, method.name) for temperature, method in one.curves] == [(0.5, "capo"), (1, "capo")]
    plain, few, many = ({stage.key for stage in own.stages()[:-1]} for own in (experiment(), one, every))
    assert plain < few < many
    assert one.score_stage.key != every.score_stage.key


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
        validate(load_config("smoke", {"methods": ("sft_matched", "capo"), **settings}))


def test_a_new_key_or_architecture_field_at_its_default_renames_no_stage(monkeypatch):
    before = experiment()
    keys, arch = {stage.key for stage in before.stages()}, before.backbone.policy.model.arch
    for section in ("lora", "optimizer", "capo", "sft"):
        monkeypatch.setitem(configs.DEFAULTS, f"{section}.new", 1)
    assert {stage.key for stage in experiment().stages()} == keys
    reads = configs.Reads("lora.new")
    assert [reads(configs.make_config({"lora.new": value})) for value in (1, 2)] == [{}, {"lora.new": 2}]

    wider = dataclasses.make_dataclass("Wider", [("new", int, 1)], bases=(Architecture,), frozen=True)
    assert wider(**vars(arch)).fingerprint == arch.fingerprint != wider(**vars(arch), new=2).fingerprint


# Keys whose value is a choice, or that need another key beside them. Any other number is doubled.
OTHER_VALUES = {
    "capo.loss": "ipo",
    "capo.contrast": "any",
    "few_shot.selection": "nearest",
    "soft_bce.shares": "intensity",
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
}


def test_every_key_that_can_change_a_result_is_read_by_some_stage(tiny_model, tmp_path):
    (tmp_path / "swaps").write_text("soup,cake")
    methods = tuple(name for name in TABLE if name not in ("adapted", "unadapted"))
    base = {"methods": methods, "encoder.name": str(tiny_model("bert")), "capo.contrast": "near"}
    base |= {"fairness.swaps": str(tmp_path / "swaps"), "data.annotators": ("Ann1", "Ann2")}
    first = experiment(**base, **{"data.max_items": 4, "eval.max_items": 1, "edo.members": 1})
    keys, settings = {stage.key for stage in first.stages()}, configs.flatten(first.config)
    numbers = {k: 2 * v or 1 for k, v in configs.result_settings(settings).items() if type(v) in (int, float)}
    changes = {k: v for k, v in numbers.items() if not k.startswith("data.")} | {"prefix_bridge.joint": True}
    for key, value in (changes | OTHER_VALUES).items():
        other = Experiment(configs.make_config(settings | {key: value}), given=first.whole_corpus)
        assert {stage.key for stage in other.stages()} != keys, key


def test_majority_alone_needs_no_weights_and_no_tokenizer(tiny_model, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny_model("llama") / "config.json").read_bytes())
    settings = {"methods": "majority", "model.name": str(tmp_path), "wandb.mode": "disabled"}
    assert "label_accuracy" in set(run(load_config("smoke", settings), tmp_path / "run").metric)


def test_an_annotators_stages_do_not_depend_on_who_else_is_a_target():
    alone, all_four = experiment(), experiment(**{"data.annotators": []})
    assert {stage.key for stage in alone.stages()[:-1]} < {stage.key for stage in all_four.stages()}


def targets(row):
    return [
        [int(row.tokens[key]) for key in range(last + 1) if last < row.reach[key]] for last in row.last[row.is_target]
    ]


@pytest.mark.parametrize("contrast", ["any", "different_label"])
def test_the_control_has_capos_targets_and_schedule_at_every_step(contrast):
    both = experiment(**{"capo.contrast": contrast, "capo.epochs": 1.5, "batch.rows": 2})
    capo, control = (next(TABLE[method].data(both, ["Ann1"])).stream for method in ("capo", "sft_continued"))
    assert capo.steps == control.steps > 10
    assert TABLE["capo"].schedule(both.config) == TABLE["sft_continued"].schedule(both.config)
    for step in range(capo.steps):
        assert list(map(targets, capo.step_rows(step))) == list(map(targets, control.step_rows(step)))
    assert costs.measure(control.rows).pairs == 0 < costs.measure(capo.rows).pairs


def test_pooled_and_shuffled_methods_see_what_they_should():
    def seen(method, annotator):
        (data,) = TABLE[method].data(experiment(), [annotator])
        return {tuple(target) for row in data.stream.rows for target in targets(row)}

    everyone, own, shuffled = seen("sft_pooled", "all"), seen("capo", "Ann1"), seen("capo_shuffled", "Ann1")
    assert own == seen("sft", "Ann1")
    assert own | shuffled < everyone
    assert len(own & shuffled) / len(own) == pytest.approx(0.25, abs=0.15)


def test_a_stage_with_no_pair_is_refused():
    agreed = experiment(**{"capo.contrast": "different_label"})
    items = tuple(item for item in agreed.corpus.splits["train"] if len({a.label for a in item.annotations}) == 1)
    vars(agreed)["corpus"] = dataclasses.replace(agreed.corpus, splits={**agreed.corpus.splits, "train": items})
    with pytest.raises(CapoError, match=r"leaves Ann1.* with no preference pair"):
        agreed.check()


def test_a_worked_count_of_flops():
    policy = experiment(**{"model.name": "llama-nano", "lora.rank": 2}).backbone.policy
    linear = 2 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 96)
    lora = 2 * 2 * (2 * 64 + 2 * 48 + 3 * 128)
    forward = np.array([2 * linear * 10 + 2 * 512 * 32 * 4, 2 * lora * 10, 4 * 2 * 32 * 55])
    work = costs.Work(tokens=10, attended=55, scored=4)
    assert costs.flops(policy, work, training=False) == forward.sum()
    assert costs.flops(policy, work) == forward @ [2, 3, 3]
