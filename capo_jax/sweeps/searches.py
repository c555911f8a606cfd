"""The searches of a sweep's cells. Seeds share one, and each size starts from the next smaller's."""

from capo_jax.methods.experiment import Experiment
from capo_jax.methods.inputs import Inputs, Library
from capo_jax.methods.tuning.search import Search
from capo_jax.settings.config import Settings, make_config, result_settings
from capo_jax.steps.executor import Executor
from capo_jax.sweeps.record import family
from capo_jax.workdir.folder import Workdir

_OF_A_SIZE = ("model.name", "model.revision")


class Searches:
    def __init__(self, planned: Workdir, library: Library, executor: Executor) -> None:
        self._planned, self._library, self._executor = planned, library, executor
        self._ladders: dict[tuple, dict[tuple, Search]] = {}

    def of(self, settings: Settings) -> Search:
        """It runs on the sweep's first seed, whichever cells this worker has."""
        ladder, size = self._ladders.setdefault(_apart_from(settings, *_OF_A_SIZE), {}), _apart_from(settings)
        if size not in ladder:
            first = next(cell.settings for cell in self._planned.cells if _apart_from(cell.settings) == size)
            own = Experiment(Inputs(make_config(first), self._library))
            kin = (other for other in ladder.values() if family(other.experiment) == family(own))
            smaller = [other for other in kin if _size(other.experiment) < _size(own)]
            nearest = max(smaller, key=lambda other: _size(other.experiment), default=None)
            ladder[size] = Search(own, self._executor, nearest)
        return ladder[size]


def _apart_from(settings: Settings, *keys: str) -> tuple:
    return tuple(item for item in result_settings(settings).items() if item[0] not in ("seed", "eval.splits", *keys))


def _size(experiment: Experiment) -> int:
    return experiment.subject.parameters["total"]
