import math
import re

import pytest
import sacrebleu

from capo_jax.data import demo
from capo_jax.data.corpus import Annotation, Item
from capo_jax.data.tasks import Task
from capo_jax.data.words import is_english, punctuation, spaced, words
from capo_jax.evaluation.metrics import attribution, style
from capo_jax.evaluation.metrics.answers import Answers, Case
from capo_jax.evaluation.metrics.fitted import Fitted
from capo_jax.evaluation.metrics.table import measure
from capo_jax.evaluation.predictions import Output, Prediction

TASK = Task("", "{text}", ("x",))


@pytest.mark.parametrize(
    ("text", "expected", "marks"),
    [
        ("今天有雾。", "今 天 有 雾", 1),
        ("GPUでコーヒー", "gpu で コ ー ヒ ー", 0),
        ("วันนี้", "วั น นี้", 0),
        ("दिन और दान।", "दिन और दान", 1),
        ("كَتَبَ الدَّرْسَ", "كَتَبَ الدَّرْسَ", 0),
        ("안개가 낀다", "안개가 낀다", 0),
        ("Cafe\N{COMBINING ACUTE ACCENT}, isn\N{RIGHT SINGLE QUOTATION MARK}t it", "café isn't it", 2),
    ],
)
def test_words_in_any_script(text, expected, marks):
    assert (len(words(text)), punctuation(text)) == (len(expected.split()), marks)
    assert words(text) == words(expected) and words(expected)[0] == expected.split()[0]


def test_english_is_split_as_plain_patterns_split_it():
    texts = [a.explanation for item in demo.generate_items("dev") for a in item.annotations] + ["“½ a_b” — 3.5 ❤️ it's"]
    for text in texts:
        assert words(text) == re.findall(r"\w+(?:'\w+)?", text.lower())
        assert (punctuation(text), spaced(text)) == (len(re.findall(r"[^\w\s]", text)), text)
    assert is_english(texts)


def figures(human, generated):
    item = Item("1", {"text": "t"}, (Annotation("A", "x", human), Annotation("B", "x", f"{human} {human}")))
    output = Output.parse(TASK, TASK.response("x", generated))
    fitted = Fitted(TASK, {"train": [item], "dev": [item]}, "dev")
    answers = Answers([Case("A", item, Prediction("1", output, [output], [1.0], []))], fitted)
    return measure(answers) | measure(answers.answers[0])


def test_one_other_character_costs_one_word():
    human, generated = "早上的雾到中午才散去。", "早上的云到中午才散去。"
    found = figures(human, generated)
    assert (found["rouge_l"], found["words"]) == (pytest.approx(0.9), 10)
    assert found["bleu"] == pytest.approx(sacrebleu.corpus_bleu([generated], [[human]], tokenize="zh").score)


def test_vowel_signs_tell_words_apart():
    assert figures("दिन", "दान")["rouge_1"] == figures("كَتَبَ", "كُتُب")["rouge_1"] == 0
    assert attribution.plain("दिन, दान।") == "दिन दान"


@pytest.mark.parametrize("text", ["Туман не рассеялся", "Der Nebel will sich nicht lichten, was so schade ist. " * 9])
def test_english_features_are_left_out_for_other_languages(text):
    found = figures(text.strip(), text.strip())
    kept = [name for name in style.FEATURES if not math.isnan(found.get(f"style_kl_{name}", math.nan))]
    assert kept == ["words", "input_reuse", "punctuation", "variety"]
    assert style.notes(kept) == ["The text is not English, so the style features negation and modals are left out."]
    assert "style_kl_modals" in figures("It may not lift.", "It will lift.")
