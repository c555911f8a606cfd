"""Cross-Annotator Preference Optimization in JAX. docs/api.md describes the names in `__all__`."""

import importlib
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that importing the package costs nothing.
_HOMES = {
    "CapoError": "errors",
    **dict.fromkeys(["axis", "grid", "zipped"], "settings.axes"),
    **dict.fromkeys(["default_config", "load_config"], "settings.config"),
    **dict.fromkeys(["run", "sweep"], "sweeps.sweeps"),
    "fit_law": "scaling.laws",
    "open_run": "use.runs",
    **dict.fromkeys(["register", "add_key"], "settings.registry"),
    "add_method": "methods.table",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'capo_jax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"capo_jax.{_HOMES[name]}"), name)
