"""What an experiment asks of a method. Nothing outside `methods/` knows more. docs/extending.md has an example."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

from capo_jax import storage
from capo_jax.data.corpus import content
from capo_jax.errors import CapoError
from capo_jax.evaluation.evaluator import LabelPredictions
from capo_jax.evaluation.metrics.answers import Case
from capo_jax.evaluation.predictions import Prediction
from capo_jax.methods.setup import Setup
from capo_jax.settings.config import Reads
from capo_jax.storage import Record
from capo_jax.training import hosts
from capo_jax.workdir.stages import Attempt, Job, Stage

_PREDICTIONS_FILE = "predictions.jsonl"


@dataclasses.dataclass(frozen=True)
class Method:
    """
    Attributes:
        reads: Its own config keys. A change of one redoes its stages.
        controls: What it claims to beat, the fairest first. A method that has any leads the table and the report, and
            is compared with every other.
        baselines: What else it is compared with. All methods are compared with the human.
        claims: The methods that the report's first sentence judges it against.
        title: Its name in a sentence, or for a control what it is.
        caveat: Printed under a table that has it.
        explains: Whether it writes explanations.
        metric: The one that it is made for, and by which its settings are chosen. By default, NLL.
        tempers: Whether it has a curve over `eval.temperatures`.
        answers: Whether it gives responses for one annotator at a time. Otherwise it gives only labels, for anyone.
    """

    name: str
    _: dataclasses.KW_ONLY
    reads: Reads = dataclasses.field(default_factory=Reads)
    controls: tuple[str, ...] = ()
    baselines: tuple[str, ...] = ()
    claims: tuple[str, ...] = ()
    title: str = ""
    caveat: str = ""
    explains: bool = True
    metric: str = ""
    tempers: ClassVar[bool] = False
    answers: ClassVar[bool] = True

    @property
    def matches(self) -> str:
        """The method whose dev NLL it is made to have, if any. It is then read only beside that method."""
        return ""

    @property
    def needs(self) -> set[str]:
        """The models that it loads: "decoder", "encoder", both or neither."""
        return set()

    def check(self, setup: Setup) -> None:
        """Raises a CapoError for what the data makes impossible. No weights are loaded yet."""

    def skipped(self, setup: Setup) -> dict[str, list[str]]:
        """The targets whom it cannot serve, by what they lack."""
        return {}

    def targets(self, setup: Setup) -> tuple[str, ...]:
        """Those whom it serves."""
        skipped = {name for names in self.skipped(setup).values() for name in names}
        return tuple(name for name in setup.annotators if name not in skipped)

    def training(self, setup: Setup) -> Iterable[Job]:
        """All that must be done before it can predict, in order. Methods may share jobs."""
        return ()

    def prediction(self, setup: Setup) -> Iterable[Job]:
        raise NotImplementedError

    def cases(self, setup: Setup, split: str) -> list[Case]:
        """Its responses, once its jobs are done."""
        return []

    def labels(self, setup: Setup, split: str) -> LabelPredictions:
        """Its labels, if it gives no responses."""
        return {}

    def answer(self, setup: Setup, annotator: str, greedy: bool) -> list[Record]:
        """For `setup.asked`, if its record has no model that `capo generate` can load by itself."""
        raise CapoError(f"{self.name} cannot answer new items.")

    def figures(self, setup: Setup) -> dict[str, Record]:
        """By annotator, numbers of its own for results.csv."""
        return {}

    def warnings(self, setup: Setup) -> Iterable[str]:
        """What a reader of its results must know."""
        return ()

    def record(self, setup: Setup) -> Record:
        """Its part of cell.json."""
        return {}

    def receipt(self, setup: Setup) -> Record:
        return {"backbone": setup.config.model.name if "decoder" in self.needs else None}


class Answering(Method):
    """Has a stage of predictions for each annotator and split."""

    def prediction_inputs(self, setup: Setup, annotator: str) -> Record:
        """What its predictions depend on, besides the items."""
        return self.reads(setup.config)

    def predict(self, setup: Setup, annotators: Sequence[str], split: str) -> Iterable[tuple[list[Prediction], Record]]:
        """For each annotator, the predictions for their held-out items, and counts of what was cut."""
        raise NotImplementedError

    def prediction_stages(self, setup: Setup, split: str) -> Iterator[Stage]:
        for annotator in self.targets(setup):
            if items := setup.held_out(split, annotator):
                inputs = {"method": self.name, "annotator": annotator, "split": split}
                inputs |= {"items": storage.digest(content(items)), "train": setup.corpus.digests["train"]}
                yield Stage(setup.workdir, "predict", "predict", inputs | self.prediction_inputs(setup, annotator))

    def prediction(self, setup: Setup) -> Iterator[Job]:
        for split in setup.config.eval.splits:
            work = functools.partial(self._write_predictions, setup, split)
            yield from Job.in_groups(list(self.prediction_stages(setup, split)), work, setup.backbone.adapters_at_once)

    def cases(self, setup: Setup, split: str) -> list[Case]:
        return [
            Case(stage.inputs["annotator"], item, Prediction.from_record(record))
            for stage in self.prediction_stages(setup, split)
            for item, record in zip(
                setup.held_out(split, stage.inputs["annotator"]),
                storage.read_records(stage.output(_PREDICTIONS_FILE)),
                strict=True,
            )
        ]

    def record(self, setup: Setup) -> Record:
        stages = (stage for split in setup.config.eval.splits for stage in self.prediction_stages(setup, split))
        places = ((stage, {key: stage.inputs[key] for key in ("method", "annotator", "split")}) for stage in stages)
        return {"predictions": [place | {"path": stage.relative(_PREDICTIONS_FILE)} for stage, place in places]}

    def _write_predictions(self, setup: Setup, split: str, attempts: Sequence[Attempt]) -> Iterator[Record]:
        found = self.predict(setup, [attempt.stage.inputs["annotator"] for attempt in attempts], split)
        for attempt, (predictions, counts) in zip(attempts, found, strict=True):
            records = [prediction.to_record() for prediction in predictions]
            hosts.on_leader(functools.partial(storage.write_records, attempt.folder / _PREDICTIONS_FILE, records))
            yield {"counts": counts}
