"""A method is a function from a cell's inputs to steps. It does no work itself. See docs/guides/extending.md."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import ClassVar

from capo_jax.errors import CapoError
from capo_jax.methods.inputs import Inputs, Items, once_a_cell
from capo_jax.methods.scoring import PREDICTIONS_FILE, LabelItems, Predict, Score
from capo_jax.steps.step import Step
from capo_jax.steps.store import Context, Store
from capo_jax.storage import Record


@dataclasses.dataclass(frozen=True)
class Method:
    """
    Attributes:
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

    def check(self, cell: Inputs) -> None:
        """Raises a CapoError for what the data makes impossible. No weights are loaded yet."""

    def skipped(self, cell: Inputs) -> dict[str, list[str]]:
        """The targets whom it cannot serve, by what they lack."""
        return {}

    def targets(self, cell: Inputs) -> tuple[str, ...]:
        """Those whom it serves."""
        skipped = {name for names in self.skipped(cell).values() for name in names}
        return tuple(name for name in cell.annotators if name not in skipped)

    def training(self, cell: Inputs) -> Iterable[Step]:
        """The steps that make its models, also for targets with nothing to predict. What they need comes with them."""
        return ()

    def predictions(self, cell: Inputs, split: str) -> Sequence[Predict]:
        """Its responses, by one step for each annotator."""
        return ()

    def figures(self, cell: Inputs) -> Sequence[Step]:
        """The steps whose records have numbers of its own for results.csv."""
        return ()

    def label_score(self, cell: Inputs, split: str, scored: LabelItems) -> Score | None:
        """If it gives labels and no responses."""
        return None

    def answer(self, cell: Inputs, context: Context, items: Items, annotator: str, temperature: float) -> list[Record]:
        """For new items, if its record has no model that `capo generate` can load by itself."""
        raise CapoError(f"{self.name} cannot answer new items.")

    def warnings(self, cell: Inputs, store: Store) -> Iterable[str]:
        """What a reader of its results must know. Like the next two, it is asked once its steps are done."""
        return ()

    def record(self, cell: Inputs, store: Store) -> Record:
        """Its part of cell.json."""
        return {}

    def receipt(self, cell: Inputs, store: Store) -> Record:
        return {"backbone": cell.config.model.name if "decoder" in self.needs else None}


class Answering(Method):
    """Predicts for one annotator at a time."""

    def prediction(self, cell: Inputs, annotator: str, split: str) -> Predict:
        raise NotImplementedError

    def place(self, cell: Inputs, annotator: str, split: str) -> tuple[str, str, str, str, Items]:
        """The first fields of any `Predict`."""
        return "predict", annotator, self.name, split, cell.held_out(split, annotator)

    @once_a_cell
    def predictions(self, cell: Inputs, split: str) -> Sequence[Predict]:
        return [self.prediction(cell, name, split) for name in self.targets(cell) if cell.held_out(split, name)]

    def record(self, cell: Inputs, store: Store) -> Record:
        def entry(step: Predict) -> Record:
            path = store[step].relative(PREDICTIONS_FILE)
            return {"method": self.name, "annotator": step.owner, "split": step.split, "path": path}

        return {"predictions": [entry(s) for split in cell.config.eval.splits for s in self.predictions(cell, split)]}
