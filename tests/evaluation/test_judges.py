import csv
import http.server
import json
import re
import shutil
import threading
import time

import pytest
from etils import epath

from capo_jax import cli, storage
from capo_jax.data import demo
from capo_jax.errors import CapoError, RunError
from capo_jax.evaluation.judges import judging, sheets
from capo_jax.evaluation.judges.judging import Lineup, Trial
from capo_jax.evaluation.judges.language_models import EndpointJudge, LocalJudge, read_letter
from tests import support

LINEUP = Lineup(list(demo.generate_items("train")), 8, seed=0)
TRIALS = [
    Trial("human", a.annotator, item.id, a.explanation)
    for item in list(demo.generate_items("dev"))[:20]
    for a in item.annotations
]


def by_overlap(prompt):
    """A judge who names the writer whose examples most often open as the text does."""
    opening = re.search(r"Text: (\w*)", prompt)[1]
    writers = re.findall(r"Writer (\w):\n(.*?)\n\n", prompt, re.S)
    return max(writers, key=lambda writer: writer[1].count(f"- {opening} "))[0]


def endpoint(requests, script=()):
    """Answers as `script` says (a status, "stall", "junk", or the words of a refusal), and then as `by_overlap`."""
    script = list(script)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append((self.path, self.headers["Authorization"], body))
            action = script.pop(0) if script else 200
            if action == "stall":
                threading.Event().wait(1.5)
                return
            if isinstance(action, bytes):
                self.send_response(400)
                self.end_headers()
                self.wfile.write(action)
                return
            self.send_response(200 if action == "junk" else action)
            if action == 529:
                self.send_header("Retry-After", "1")
            self.end_headers()
            reply = {"choices": [{"message": {"content": f"Writer {by_overlap(body['messages'][0]['content'])}."}}]}
            self.wfile.write(b"<html>" if action == "junk" else json.dumps(reply).encode())

    return support.serving(Handler)


def test_an_endpoint_is_blind_retried_and_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    requests = []
    with endpoint(requests, [429, "stall", 503]) as url:
        judge = EndpointJudge(f"{url}/v1", "m", epath.Path(tmp_path), timeout=1, backoff=0)
        guesses = judging.ask(judge, LINEUP, TRIALS)
    assert judging.accuracies(TRIALS, guesses)[0]["low"] > 0.5
    assert {request[:2] for request in requests} == {("/v1/chat/completions", "Bearer secret")}
    assert not re.search("Ann[1-4]|human", json.dumps(requests))
    assert judging.ask(judge, LINEUP, TRIALS) == guesses  # The server is gone.
    assert not any("secret" in path.read_text() for path in tmp_path.iterdir())


def test_a_model_that_refuses_temperature_zero_is_asked_without_it(tmp_path):
    requests = []
    with endpoint(requests, [b'{"error": {"param": "temperature", "code": "unsupported_value"}}']) as url:
        assert None not in judging.ask(EndpointJudge(url, "m", epath.Path(tmp_path)), LINEUP, TRIALS[:1])
    assert [body.get("temperature") for _, _, body in requests] == [0, None]


@pytest.mark.parametrize(
    ("script", "error", "message"),
    [
        ([401], CapoError, "HTTP 401"),
        ([b"No such\nmodel"], CapoError, r"HTTP 400 Bad Request \(No such model\)"),
        (["junk"], CapoError, "chat completion"),
        ([500] * 3, RunError, r"failed 3 times \(.*500"),
    ],
)
def test_a_failing_endpoint_gets_one_message(tmp_path, script, error, message):
    requests = []
    with endpoint(requests, script) as url, pytest.raises(error, match=message):
        judging.ask(EndpointJudge(url, "m", epath.Path(tmp_path), retries=2, backoff=0), LINEUP, TRIALS)
    assert len(requests) == len(script)


def test_a_busy_endpoint_gets_the_pause_that_it_asks_for(tmp_path):
    start = time.monotonic()
    with endpoint([], [529]) as url:
        assert judging.ask(EndpointJudge(url, "m", epath.Path(tmp_path), backoff=0), LINEUP, TRIALS[:1]) != [None]
    assert time.monotonic() - start >= 1


@pytest.mark.parametrize(
    ("reply", "letter"),
    [("B", "B"), ("**c**.", "C"), ("A guess: Writer D", "D"), ("Writer A or Writer B", None), ("Z", None), ("", None)],
)
def test_reading_a_reply(reply, letter):
    assert read_letter(reply, "ABCD") == letter


def test_a_favourite_letter_favours_no_annotator():
    guesses = judging.ask(lambda prompts, _: ["A"] * len(prompts), LINEUP, TRIALS)
    assert [guesses.count(name) for name in LINEUP.examples] == [20] * 4


def test_a_local_judge_names_the_likeliest_letter(tiny_model, tokenizer):
    from third_party import transformers_reference as reference

    prompts, model = (
        [f"{text} Answer: Writer" for text in ("Soup.", "The bread was good.", "No")],
        reference.load(tiny_model("llama")),
    )

    def logprob(prompt, letter):
        return reference.response_logprob(model, tokenizer(prompt).input_ids, tokenizer(f" {letter}").input_ids)

    expected = [max("ABCD", key=lambda letter, p=prompt: logprob(p, letter)) for prompt in prompts]
    assert LocalJudge(support.runner(tiny_model("llama")), tokenizer)(prompts, list("ABCD")) == expected


def fill_in(folder, path, letter_of, encoding="utf-8", delimiter=",", title=()):
    with (folder / "sheet.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(
            [*title, header, *([*row[:2], letter_of(row[0])] for row in rows)]
        )
    return path


@pytest.mark.parametrize(
    "saved_as",
    [
        {},
        {"encoding": "cp1252", "delimiter": ";", "title": [["My sheet"], []]},
        {"encoding": "utf-16", "delimiter": "\t"},
    ],
)
def test_sheets_are_blind_and_read_back(tmp_path, saved_as):
    trials = [*TRIALS, Trial("capo", "Ann1", "dev-0", "=1+1 é"), Trial("capo", "Ann2", "dev-0", "")]
    sheets.write_sheets(LINEUP, trials, tmp_path)
    shown = (tmp_path / "sheet.csv").read_text() + (tmp_path / "examples.csv").read_text()
    assert not re.search("Ann[1-4]|human|capo|dev-", shown)
    assert ",'=1+1 é," in shown
    key = storage.read_json(tmp_path / "key.json")
    letter = {name: letter for letter, name in key["letters"].items()}
    right = fill_in(
        tmp_path, tmp_path / "1.csv", lambda row: f" {letter[key['rows'][row]['annotator']].lower()} ", **saved_as
    )
    report = sheets.score_sheets([right], tmp_path / "key.json")
    assert {method["method"]: method["accuracy"] for method in report["methods"]} == {"human": 1, "capo": 0.5}

    lazy = fill_in(tmp_path, tmp_path / "2.csv", lambda row: "A" if key["rows"][row]["method"] == "human" else "")
    report = sheets.score_sheets([right, lazy], tmp_path / "key.json")
    assert report["agreement"] == pytest.approx({"share": 0.25, "kappa": 0})
    assert list(report["blank"].values()) == [0, 1]


def test_a_wrong_sheet_is_refused_and_none_is_overwritten(tmp_path):
    sheets.write_sheets(LINEUP, TRIALS, tmp_path)
    sheets.write_sheets(LINEUP, TRIALS[1:], tmp_path / "other")
    with pytest.raises(CapoError, match=r"1\.csv, row 2: the writer is 'E'"):
        sheets.score_sheets([fill_in(tmp_path, tmp_path / "1.csv", lambda _: "E")], tmp_path / "key.json")
    with pytest.raises(CapoError, match="Is it the key of this sheet"):
        sheets.score_sheets([fill_in(tmp_path, tmp_path / "1.csv", lambda _: "A")], tmp_path / "other/key.json")
    with pytest.raises(CapoError, match="already exists"):
        sheets.write_sheets(LINEUP, TRIALS, tmp_path)


def test_the_commands_report_the_human_text_beside_the_models(finished_run, tiny_model, tmp_path, capsys):
    workdir = str(shutil.copytree(finished_run[0], tmp_path / "run"))

    def methods(*arguments):
        capsys.readouterr()
        assert cli.main(["judge", *map(str, arguments), "--json"]) == 0
        return {method["method"]: method["trials"] for method in json.loads(capsys.readouterr().out)["methods"]}

    expected = {"human": 12, "sft": 12, "capo": 12}
    with endpoint([]) as url:
        assert methods("model", workdir, "--model", "m", "--endpoint", url) == expected
    assert methods("model", workdir, "--model", tiny_model("llama"), "--examples", 1) == expected
    assert cli.main(["judge", "sheet", workdir, "--out", str(tmp_path)]) == 0
    assert (
        methods("read", fill_in(tmp_path, tmp_path / "1.csv", lambda _: "A"), "--key", tmp_path / "key.json")
        == expected
    )
