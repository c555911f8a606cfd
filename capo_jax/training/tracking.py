"""Training curves in local files, which are the record, and their copy in Weights & Biases."""

import contextlib
import io
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from etils import epath

from capo_jax import storage
from capo_jax.console import log
from capo_jax.errors import Damaged, Preempted, RunError
from capo_jax.storage import Record
from capo_jax.training import hosts

_STATE_FILE = "wandb.json"
_AGENT_VARIABLES = ("WANDB_SWEEP_ID", "WANDB_RUN_ID", "WANDB_SWEEP_PARAM_PATH")
_EXIT_CODES = {"done": 0, "failed": RunError.exit_status, "interrupted": Preempted.exit_status}


class Curve:
    """One adapter's metrics in one run: a point for each step, and one for each dev evaluation."""

    def __init__(
        self, path: epath.Path, earlier: Sequence[epath.Path], listener: Callable[[list[Record]], None]
    ) -> None:
        self._path, self._earlier, self._listener = path, earlier, listener
        self.points: list[Record] = []

    def resume(self, step: int) -> None:
        """Takes over the points up to the restored step. Later ones will be made again."""

        def read() -> list[Record]:
            histories = (storage.read_records(path) for path in self._earlier if path.exists())
            kept = ([point for point in points if point["step"] <= step] for points in histories)
            return max(kept, key=len, default=[])

        self.points = hosts.on_leader(read) if step else []  # Every host finds the best step from them.

    def add(self, point: Record) -> None:
        self.points.append(point)
        self._listener(self.points)

    def save(self) -> None:
        if hosts.is_leader():
            storage.write_records(self._path, self.points)  # Whole, since a bucket has no append.


def _new_id() -> str:
    return uuid.uuid4().hex[:12]


def _stored_state(folder: epath.Path) -> Record:
    try:
        return storage.read_json(folder / _STATE_FILE, "id", "sent")
    except Damaged:
        return {"id": _new_id(), "sent": {}}


def was_sent(folder: epath.Path, key: str) -> bool:
    return key in _stored_state(folder)["sent"]


def _is_under_agent() -> bool:
    return _AGENT_VARIABLES[0] in os.environ


def _leave_agent() -> None:
    """An agent hands its process one run. Until this is done, W&B gives that to whoever asks for any."""
    if _is_under_agent():
        import wandb

        for name in _AGENT_VARIABLES:
            os.environ.pop(name, None)
        wandb.teardown()


def end_agents_run(state: str) -> None:
    """If no cell has taken it, as when one is stopped while its model loads. The agent's sweep waits for its end."""
    if _is_under_agent():
        with tempfile.TemporaryDirectory() as folder:
            Tracker(epath.Path(folder), "online", {}).close(state)


class Tracker:
    """The W&B run of a cell or a report. Whatever goes wrong with W&B is one warning, and the experiment goes on.

    Each curve has a step axis of its own, since W&B drops a point whose built-in step goes back. A
    restart keeps the run's id, and sends the points that have not arrived.
    """

    def __init__(self, folder: epath.Path, mode: str, config: Mapping[str, Any], **names: str | None) -> None:
        self._path = folder / _STATE_FILE
        self._run: Any = None
        self._defined: set[str] = set()
        self._has_warned = False
        if mode == "disabled" or not hosts.is_leader():
            return
        self._state = _stored_state(folder)
        if killed := self._state.pop("open", None):  # Its points are not counted as sent, so they would come twice.
            storage.remove(folder / "wandb" / epath.Path(killed).name)
        storage.write_json(self._path, self._state)
        with self._shielded():
            self._run = self._open(folder, mode, config, names)
            if self._run.id != self._state["id"]:  # As under an agent, which hands out ids of its own.
                self._state = {"id": self._run.id, "sent": {}}
            own = {"open": epath.Path(self._run.dir).parent.name} if self._run.offline else {}
            storage.write_json(self._path, self._state | own)

    def curve(self, name: str, key: str, points: Sequence[Record]) -> None:
        """Sends what is new in `points`. `key` tells apart the runs that have had this `name`."""
        if self._run is None:
            return
        name = name.replace("*", "%2A")  # W&B refuses a pattern with a star anywhere but at its end.
        sent, counter = self._state["sent"], f"_points_{key}"
        with self._shielded():
            if key not in self._defined:
                self._defined.add(key)
                self._run.define_metric(f"{name}/*", step_metric=f"{name}/step")
                if self._run.resumed:  # After a kill, only the server knows what has arrived.
                    sent[key] = max(sent.get(key, 0), self._run.summary.get(counter, 0))
            for point in points[sent.get(key, 0) :]:
                sent[key] = sent.get(key, 0) + 1
                self._run.log({f"{name}/{metric}": value for metric, value in point.items()} | {counter: sent[key]})

    def results(self, summary: Mapping[str, Any], generations: Sequence[Record]) -> None:
        if self._run is None:
            return
        with self._shielded():
            import wandb

            self._run.summary.update(summary)
            rows = [list(row.values()) for row in generations]
            if rows:
                self._run.log({"generations": wandb.Table(columns=list(generations[0]), data=rows)})

    def report(self, key: str, comparisons: Any, figures: Sequence[epath.Path]) -> None:
        """`comparisons` is a DataFrame. `key` names this content, for `was_sent`."""
        if self._run is None:
            return
        with self._shielded():
            import PIL.Image
            import wandb

            images = {f"figures/{f.stem}": wandb.Image(PIL.Image.open(io.BytesIO(f.read_bytes()))) for f in figures}
            self._run.log({"comparisons": wandb.Table(dataframe=comparisons), **images})
            self._state["sent"] = {key: 1}

    def close(self, state: str = "done") -> None:
        """`state` is a cell's. A sweep queues a run again only if it is marked as preempted and its status is not 0."""
        if self._run is None:
            return
        with self._shielded():
            local, is_offline = epath.Path(self._run.dir).parent, self._run.offline
            if state == "interrupted":
                self._run.mark_preempting()
            self._run.finish(exit_code=_EXIT_CODES[state])
            if is_offline and storage.is_remote(self._path):  # This machine's disk may go with it.
                for name in storage.sizes(local):
                    if not name.startswith("logs/"):
                        storage.copy(local / name, self._path.parent / "wandb" / local.name / name)
            storage.write_json(self._path, self._state)
        with self._shielded():
            _leave_agent()

    def _open(self, folder: epath.Path, mode: str, config: Mapping[str, Any], names: Mapping[str, Any]) -> Any:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        settings = wandb.Settings(
            silent=True,
            console="off",
            finish_timeout=120,
            # Its system probes ask cloud metadata servers what machine this is.
            x_disable_stats=True,
            x_disable_meta=True,
            x_disable_machine_info=True,
        )
        directory = storage.cache_folder("wandb") if storage.is_remote(folder) else folder
        options = {
            "id": self._state["id"],
            "config": dict(config),
            "dir": str(directory),
            "settings": settings,
            "resume": "allow",  # Offline too, or `wandb sync` would not continue the run.
            "reinit": "create_new",
            **names,
        }
        if mode == "online":
            try:
                return wandb.init(mode="online", **options)
            except Exception as error:
                log.warning("W&B cannot be reached (%s). Logging offline, for `wandb sync` to send later.", error)
                # The client still holds the failed run's id, and would write nothing under it.
                options["id"] = _new_id()
                _leave_agent()
        return wandb.init(mode="offline", **options)

    @contextlib.contextmanager
    def _shielded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                log.warning("W&B failed (%s). The run goes on, and its local files are complete.", error)
            self._has_warned = True
