"""Settings for a whole process, which a library must leave to its caller."""

import ctypes
import functools
import gc
import glob
import logging
import os
import sys
import types
from typing import Any

from capo_jax import storage
from capo_jax.cli import audit, bench, data, doctor, evaluation, launch, plan, runs, status

_WITHOUT_MODELS = (
    *(status.status, status.clean, runs.merge, runs.report, launch.slurm, launch.tpu, launch.wandb),
    *(data.check, data.dump, audit.audit, evaluation.judge_sheet, evaluation.judge_read),
)


def prepare(call: functools.partial[None]) -> None:
    gc.set_threshold(100_000)  # At Python's 700, a third of an import or a trace goes to looking for cycles.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # A parent's W&B service, such as a notebook's, would keep a killed run open and refuse its id to the restart.
    os.environ.pop("WANDB_SERVICE", None)
    if not glob.glob("/dev/accel*") + glob.glob("/dev/vfio/[0-9]*"):
        # With no TPU here, the TPU library would look for a cloud metadata server.
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    if call.keywords.get("topology") or call.func in (launch.tpu, launch.fetch):
        os.environ["JAX_PLATFORMS"] = "cpu"  # Such a command only compiles, launches or downloads.
    _quieten_gpu_plugin(is_needed=call.func is plan.plan)
    logging.getLogger("absl").setLevel(logging.ERROR)
    if call.func in _WITHOUT_MODELS:
        return
    _keep_torch_out()
    sys.unraisablehook = _show_unless_from_a_failed_save
    # A benchmark times a real compile. On several hosts, a hit in one's cache and a miss in another's can deadlock.
    is_measuring = call.func in (bench.bench, plan.plan, doctor.doctor)
    if not is_measuring and not os.environ.get("CAPO_COORDINATOR"):
        _keep_compiled_programs()


def _quieten_gpu_plugin(is_needed: bool) -> None:
    """The `plan` extra puts it where there is no driver. Loading it there takes seconds, and prints a traceback."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        if is_needed:
            os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
        else:
            idle = types.SimpleNamespace(initialize=lambda: None)
            hidden: dict[str, Any] = {"jax_plugins.xla_cuda12": idle, "jax_cuda12_plugin": None}
            sys.modules.update(hidden)


def _show_unless_from_a_failed_save(unraisable: Any) -> None:
    """Orbax closes its event loop at the first write that fails, and each other write then complains of that."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def _keep_compiled_programs() -> None:
    """So that the cells of a sweep, and a restarted run, do not compile the same step again."""
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(storage.cache_folder("jax")))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")


def _keep_torch_out() -> None:
    """transformers imports PyTorch if it can, which costs seconds and memory. It looks once, so hide it then."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        from transformers.utils import is_torch_available

        is_torch_available()
    finally:
        del sys.modules["torch"]
