"""All that the release offered is still there, with the same defaults. Optional additions pass."""

import json

import capo_jax
from tests.release import interface


def test_python_calls_keep_working(pins):
    assert {"CapoError", *pins["interface"]["functions"]} <= set(capo_jax.__all__)
    assert issubclass(capo_jax.CapoError, Exception)
    for name, released in pins["interface"]["functions"].items():
        now = interface.parameters(getattr(capo_jax, name))
        assert now[: len(released)] == released, name
        assert all("default" in added or added["kind"].startswith("VAR_") for added in now[len(released) :]), name


def test_config_keys_keep_their_defaults(pins):
    config, released = capo_jax.default_config(), pins["interface"]["keys"]
    # As JSON, which tells 1 from 1.0 and from true: a key's type decides what it accepts.
    assert {key: json.dumps(config[key]) for key in released} == {k: json.dumps(v) for k, v in released.items()}
