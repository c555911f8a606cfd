"""Language models as judges: one of ours, or one behind an OpenAI-compatible endpoint."""

import dataclasses
import os
import re
import ssl
from collections.abc import Sequence
from typing import Any

import numpy as np
import requests
import urllib3
from etils import epath

from capo_jax import storage
from capo_jax.data.packing import ResponseGroup
from capo_jax.errors import CapoError, RunError
from capo_jax.progress import progress_bar
from capo_jax.training.inference import Runner

_RETRIED = (408, 409, 429, 500, 502, 503, 504, 529)
_RETRY = urllib3.Retry(allowed_methods={"POST"}, status_forcelist=_RETRIED, retry_after_max=120)


@dataclasses.dataclass(frozen=True)
class LocalJudge:
    """Names the letter that it finds likeliest, so it always answers."""

    runner: Runner
    tokenizer: Any

    def __call__(self, prompts: Sequence[str], letters: Sequence[str]) -> list[str | None]:
        def encode(text: str, special_tokens: bool) -> tuple[int, ...]:
            return tuple(
                self.tokenizer(text, add_special_tokens=special_tokens, split_special_tokens=True)["input_ids"]
            )

        # A tokenizer that marks word starts would double the space of " A" on its own.
        lead = len(encode("Writer", False))
        answers = tuple(encode(f"Writer {letter}", False)[lead:] for letter in letters)
        scores = self.runner.score([ResponseGroup(encode(prompt, True), answers) for prompt in prompts], "judging")
        return [letters[int(np.argmax(logprobs))] for logprobs in scores]


@dataclasses.dataclass(frozen=True)
class EndpointJudge:
    """Each answer is stored in `cache` as it arrives, so nothing is paid for twice."""

    url: str
    model: str
    cache: epath.Path
    timeout: float = 60.0
    retries: int = 5
    backoff: float = 1.0  # The first retry is at once, and the next after 2, 4, 8, ... times this many seconds.

    def __post_init__(self) -> None:
        if not re.match(r"https?://\S+$", self.url):
            raise CapoError(f"The endpoint must be a URL such as http://localhost:8000/v1, not {self.url!r}.")

    def __call__(self, prompts: Sequence[str], letters: Sequence[str]) -> list[str | None]:
        answers = []
        with progress_bar("judging", len(prompts)) as advance:
            for prompt in prompts:
                answers.append(read_letter(self._reply(prompt), letters))
                advance()
        return answers

    def _reply(self, prompt: str) -> str:
        body = {"model": self.model, "temperature": 0, "messages": [{"role": "user", "content": prompt}]}
        path = self.cache / f"{storage.digest([self.url, body])}.json"
        if not path.exists():
            storage.write_json(path, {"reply": self._post(body)})
        return storage.read_json(path)["reply"]

    def _post(self, body: dict[str, Any]) -> str:
        url = f"{self.url.rstrip('/').removesuffix('/chat/completions')}/chat/completions"
        headers = {"Authorization": f"Bearer {key}"} if (key := os.environ.get("OPENAI_API_KEY")) else {}
        retry = _RETRY.new(total=self.retries, backoff_factor=self.backoff)
        trusted = ssl.get_default_verify_paths().cafile or True  # The system's certificates, where it has any.
        try:
            with requests.Session() as session:
                session.mount(f"{url.partition(':')[0]}://", requests.adapters.HTTPAdapter(max_retries=retry))
                response = session.post(url, json=body, headers=headers, timeout=self.timeout, verify=trusted)
        except requests.RequestException as error:
            cause = getattr(error.args[0], "reason", None)  # Only retries that ran out have one.
            failure = f"{self.retries + 1} times ({cause})" if cause else f"({error})"
            raise RunError(f"{url} failed {failure}. The answers so far are kept.") from error
        if response.status_code == 400 and "temperature" in body and "temperature" in response.text:
            return self._post({name: value for name, value in body.items() if name != "temperature"})
        if not response.ok:
            said = " ".join((response.text.replace(key, "***") if key else response.text).split())[:300]
            status = f"HTTP {response.status_code} {response.reason}{said and f' ({said})'}"
            raise CapoError(f"{url} answered {status}. Check the URL, the model and OPENAI_API_KEY.")
        try:
            return str(response.json()["choices"][0]["message"]["content"] or "")
        except (ValueError, LookupError, TypeError) as error:
            raise CapoError(f"{url} did not answer with a chat completion.") from error


def read_letter(reply: str, letters: Sequence[str]) -> str | None:
    """The letter that a reply is, or the one writer that it names. The "A" of "A guess" is no answer."""
    alone = re.fullmatch(r"\W*(?:answer\W+)?([a-z])\W*", reply.strip().split("\n")[0], re.I)
    named = {alone[1].upper()} if alone else set(re.findall(r"\b[Ww]riter\W+([A-Z])\b", reply))
    return named.pop() if len(named) == 1 and named <= set(letters) else None
