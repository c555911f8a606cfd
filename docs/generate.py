"""Writes the reference pages of keys and commands from the code. `make docs` runs it."""

import itertools
import pathlib
from collections.abc import Iterator
from typing import Any

import typer

from capo_jax import cli
from capo_jax.settings.config import DEFAULTS, result_settings, shown
from capo_jax.settings.keys import KEYS
from capo_jax.settings.validation import choices_of_keys

_MOST_CHOICES = 15
_KEYS = """\
# Config keys

<!-- `make docs` writes this page from capo_jax/settings/keys.py. -->

Set a key in [a config file](../guides/sweeps.md#configs), or on the command line as `--config.capo.beta=0.3`. A list is
written `a,b`. A misspelt key or an impossible value is refused before any model loads.

A key marked † changes how a result is reached, and never the result. You can change it between the starts of a run.
"""
_COMMANDS = """\
# Commands

<!-- `make docs` writes this page from capo_jax/cli. -->

Results go to standard output, and progress to standard error. The exit status is 0 for success, 1 for a failed run,
2 for a mistake in the arguments, config or data, and 75 after a preemption.
"""


def keys_page() -> Iterator[str]:
    choices, of_results = choices_of_keys(), result_settings(DEFAULTS)
    yield _KEYS
    for section, keys in itertools.groupby(KEYS, lambda key: key.rpartition(".")[0]):
        yield f"## {section or 'General'}\n\n| Key | Default | Meaning |\n|---|---|---|"
        for key in keys:
            default, meaning = KEYS[key]
            if 1 < len(own := choices.get(key, ())) <= _MOST_CHOICES:
                meaning += f" Choices: {', '.join(f'`{name}`' for name in own)}."
            mark, text = " †" * (key not in of_results), shown(default)
            yield f"| `{key}`{mark} | {text and f'`{text}`'} | {meaning} |"
        yield ""


def commands_page() -> Iterator[str]:
    yield _COMMANDS
    yield from _sections("capo", typer.main.get_command(cli.app))


def _sections(name: str, command: Any) -> Iterator[str]:
    if hasattr(command, "commands"):
        for word, own in command.commands.items():
            yield from _sections(f"{name} {word}", own)
    else:
        context = command.context_class(command, info_name=name, terminal_width=110, help_option_names=[])
        yield f"## {name}\n\n```text\n{command.get_help(context)}\n```\n"


def pages() -> dict[pathlib.Path, str]:
    folder = pathlib.Path(__file__).parent / "reference"
    return {folder / "keys.md": "\n".join(keys_page()), folder / "commands.md": "\n".join(commands_page())}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
