"""An untrained model's answers are held to the format."""

import numpy as np
import pytest

import capo_jax
from capo_jax.data import demo
from capo_jax.data.encoding import Codec
from capo_jax.methods.decoder.in_format import outputs_in_format
from capo_jax.training.inference import Prompts
from tests import support
from third_party import transformers_reference as reference


def test_the_model_goes_on_from_its_likeliest_label(tiny_model, tokenizer):
    codec, model = Codec(tokenizer, demo.TASK, max_response_tokens=16), reference.load(tiny_model("llama"))
    prompts = [codec.prompt({"review": review}).ids for review in ("Soup.", "The bread was good.", "No")]
    request = support.runner(tiny_model("llama"), 128), Prompts(prompts, [0] * 3, [0.0])
    (outputs,) = outputs_in_format([request], [np.eye(3).tolist()], codec, "decoding")
    for prompt, label, (output,) in zip(prompts, demo.TASK.labels, outputs, strict=True):
        opening = codec.plain(f"Label: {label}\nExplanation:")
        assert output.label == label and output.explanation
        assert codec.text(opening + reference.greedy(model, prompt + opening, 16, codec.eos)).startswith(output.text)


@pytest.mark.full
def test_the_default_model_answers_without_examples(tmp_path):
    settings = {"methods": ("zero_shot", "profile"), "data.annotators": ("Ann1",), "data.max_response_tokens": 32}
    config = capo_jax.default_config()
    config.update_from_flattened_dict(settings | {"eval.max_items": 6, "eval.samples": 1})
    results = capo_jax.run(config, tmp_path).query("metric == 'parse_rate' and annotator == 'all'")
    assert len(results) == 2 and results.value.min() > 0.8
