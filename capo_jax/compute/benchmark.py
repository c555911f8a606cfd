"""The speed of each part of an experiment, on its real rows. docs/findings/performance.md defines the figures."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from capo_jax import seeds
from capo_jax.compute.forecast import context_of
from capo_jax.compute.programs import TrainStep
from capo_jax.console import log
from capo_jax.data import demo, packing
from capo_jax.data.corpus import SPLITS, Corpus
from capo_jax.data.packing import Ids
from capo_jax.data.pipeline import RowStream
from capo_jax.methods.decoder.decoding import Sampling, scored_responses
from capo_jax.methods.decoder.train import Train, trimmed_rows
from capo_jax.methods.decoder.trained import CAPO, SFT, Trained
from capo_jax.methods.experiment import Experiment
from capo_jax.methods.inputs import Inputs, Library
from capo_jax.steps.store import Context
from capo_jax.storage import Record
from capo_jax.training import costs, meshes, timing
from capo_jax.training.activity import Activity
from capo_jax.training.inference import Prompts, Runner, generate_together, score_together
from capo_jax.training.loop import Trainer
from capo_jax.workdir import provenance

DECODED_TOKENS = 32
_DECODED_PROMPTS = 32  # On each device.
_PIPELINE_STEPS = 2000
_NO_EOS = -1


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """Times the first group of adapters. Weights and reference scores do not change the cost, so none are trained.

    Attributes:
        seconds: A part stops after about this long, or after one epoch.
    """

    experiment: Experiment
    seconds: float = 30.0

    @functools.cached_property
    def annotators(self) -> tuple[str, ...]:
        return self.experiment.inputs.annotators[
            : self.experiment.subject.adapters_at_once(self.experiment.config.batch.rows)
        ]

    @functools.cached_property
    def context(self) -> Context:
        return context_of(self.experiment)

    @functools.cached_property
    def matmul_rate(self) -> float:
        return timing.matmul_rate(self.experiment.subject.model.dtype)

    def run(self, parts: Sequence[str], trace: str | None = None) -> Record:
        """CAPO's figures, with those of `parts` under their names."""
        backbone, config = self.experiment.subject, self.experiment.config
        found = {
            "model": config.model.name,
            "dataset": config.data.source,
            "device": jax.devices()[0].device_kind,
            "devices": backbone.mesh.size,
            "dtype": backbone.model.dtype,
            "versions": provenance.versions(),
            "adapters": len(self.annotators),
            **self.training(CAPO, trace),
            "peak_memory_bytes": timing.peak_memory(),
            "layout": self.layout(),
        }
        return found | {name: PARTS[name](self) for name in parts}

    def training(self, method: Trained, trace: str | None = None) -> Record:
        backbone, streams = self.experiment.subject, self._streams(method, epochs=1)
        trainer, sample = self._trainer(method), streams[0].rows[0]
        log.info("Compiling the %s step", method.name)
        step = TrainStep(trainer.recipe, len(streams), len(sample.tokens), sample.contrasts.shape[1], backbone.mesh)
        compile_seconds = timing.clock(lambda: step.program)

        log.info("Timing the %s step", method.name)
        state = trainer.start([backbone.initial_adapter(seeds.derive(name)) for name in self.annotators])
        batches, steps = trainer.batches(streams, [0] * len(streams)), [stream.steps for stream in streams]
        with jax.profiler.trace(trace) if trace else contextlib.nullcontext():
            seconds, taken = timing.time_steps(trainer, state, batches, steps, self.seconds)

        rows = [row for stream in streams for index in range(taken) for row in stream.step_rows(index)]
        work, all_rows = costs.measure(rows), [row for stream in streams for row in stream.rows]
        targets, updates = int(sum(row.is_target.sum() for row in rows)), sum(min(taken, count) for count in steps)
        flops_per_second = costs.flops(backbone.policy, work) / seconds
        return {
            "pairs_per_second": work.pairs / seconds,
            "targets_per_second": targets / seconds,
            "tokens_per_second": work.tokens / seconds,
            "flops_per_second": flops_per_second,
            "matmul_flops_per_second": self.matmul_rate,
            "utilization": flops_per_second / (self.matmul_rate * backbone.mesh.size),
            "row_fill": costs.measure(all_rows).tokens / (len(all_rows) * len(sample.tokens)),
            "pairs_per_update": work.pairs / updates,
            "targets_per_update": targets / updates,
            "steps": taken,
            "seconds": seconds,
            "compile_seconds": compile_seconds,
            "step_memory_bytes": step.compiled_bytes()[0],
        }

    def layout(self) -> Record:
        """Token slots that an epoch of CAPO takes, from the usual layout of DPO to ours."""
        experiment = self.experiment
        groups = [group for step in self._steps(CAPO) for group in step.examples.groups(self.context)]
        pairs = [
            2 * len(group.prompt) + len(group.responses[target]) + len(group.responses[contrast])
            for group in groups
            for target, contrasts in enumerate(group.contrasts)
            for contrast in contrasts
        ]
        rows = [row for stream in self._streams(CAPO, epochs=1) for row in stream.rows]
        work = costs.measure(rows)
        return {
            "pairs": len(pairs),
            "as_pairs": sum(pairs),
            "one_prompt": sum(len(group.prompt) + sum(map(len, group.responses)) for group in groups),
            "prefix_trees": work.tokens,
            "packed": len(rows) * experiment.config.batch.row_length,
            "one_item_a_row": len(groups) * max(group.size for group in groups),
            "scored": work.scored,
        }

    def sft(self) -> Record:
        return {name: value for name, value in self.training(SFT).items() if not name.startswith("pairs")}

    def reference(self) -> Record:
        """Evenly spaced items of all adapters, as many as take about `seconds`."""
        log.info("Timing the reference pass")
        runner, length = self._runner(), self.experiment.config.batch.row_length
        whole = [step.reference.response_groups(self.context).values() for step in self._steps(CAPO) if step.reference]
        groups = [piece for own in whole for group in own for piece in packing.split(group, length)]
        rows, size = packing.assign(groups, length), runner.rows_per_device * meshes.batch_shards(runner.mesh)

        def some(count: float) -> list[packing.ResponseGroup]:
            return [groups[index] for row in rows[:: math.ceil(len(rows) / max(count, size))] for index in row]

        runner.score(groups[:1])
        chosen = some(min(len(rows), size * self.seconds / timing.clock(lambda: runner.score(some(size)))))
        seconds = timing.clock(lambda: runner.score(chosen))
        work = costs.measure(
            packing.lay_out([chosen[i] for i in row], length) for row in packing.assign(chosen, length)
        )
        return {
            "responses_per_second": sum(len(group.responses) for group in chosen) / seconds,
            "tokens_per_second": work.tokens / seconds,
        }

    def decoding(self) -> Record:
        """A full batch of prompts, with evaluation's greedy text and samples, none of which may stop early."""
        log.info("Timing decoding")
        config, codec, runner = self.experiment.config, self.experiment.inputs.language_model.codec, self._runner()
        items = self.experiment.inputs.corpus.splits["train"][: _DECODED_PROMPTS * meshes.batch_shards(runner.mesh)]
        prompts = [codec.prompt(item.inputs).ids for item in items]
        temperatures = (0.0, *[config.eval.temperature] * config.eval.samples)
        steps = min(DECODED_TOKENS, config.data.max_response_tokens)
        decode = functools.partial(runner.generate, prompts, range(len(prompts)), temperatures, steps, _NO_EOS)
        decode()
        return {
            "tokens_per_second": len(prompts) * len(temperatures) * steps / timing.clock(decode),
            "prompts": len(prompts),
            "texts_per_prompt": len(temperatures),
            "new_tokens": steps,
        }

    def prediction(self) -> Record:
        """One method's, whole. An untrained model gives no EOS, so each text ends at a human response's length."""
        log.info("Timing prediction")
        experiment, codec, runner = self.experiment, self.experiment.inputs.language_model.codec, self._runner()
        split, prompts, groups, lengths = experiment.config.eval.splits[0], [], [], []
        for name in self.annotators:
            step = SFT.prediction(experiment.inputs, name, split)
            items = step.items
            ids = [codec.prompt(item.inputs).ids for item in items]
            prompts.append((runner, Prompts(ids, *Sampling.of(experiment.config).noise(step))))
            groups.append((runner, [scored_responses(codec, *pair) for pair in zip(items, ids, strict=True)]))
            lengths += [len(codec.response(annotation).ids) for item in items for annotation in item.by(name)]

        def is_whole(text: Ids) -> bool:
            return len(text) >= lengths[hash(text[: min(lengths)]) % len(lengths)]

        with Activity() as activity:
            generate_together(prompts, codec.max_response_tokens, _NO_EOS, "decoding", is_whole)
            score_together(groups, "likelihoods")
        clock, count = activity.split(), sum(len(own) for _, own in groups)
        return {"items_per_second": count / (clock["seconds"] - clock["compile_seconds"]), "items": count}

    def pipeline(self) -> Record:
        """Grain's batches alone, with no model behind them."""
        log.info("Timing the input pipeline")
        streams = self._streams(CAPO, epochs=_PIPELINE_STEPS)
        batches = self._trainer(CAPO).batches(streams, [0] * len(streams))
        counts: list[int] = []
        used = (int(packing.used_slots(rows).sum()) for rows in itertools.islice(batches, _PIPELINE_STEPS))
        seconds = timing.clock(lambda: counts.extend(used))
        return {"tokens_per_second": sum(counts) / seconds}

    def scaling(self) -> list[Record]:
        """A whole epoch of CAPO for one annotator, from text to the last step, on synthetic corpora."""
        return list(self._scaling())

    def _scaling(self) -> Iterator[Record]:
        for items, annotators in (400, 4), (4000, 4), (400, 2), (400, 16):
            splits = {split: tuple(demo.generate_items(split, items, annotators)) for split in SPLITS}
            config = self.experiment.config.copy_and_resolve_references()
            config.data.annotators, config.data.max_items, config.capo.max_contrasts = ("Ann1",), 0, 15
            inputs = Inputs(config, Library(given=Corpus("synthetic", demo.TASK, splits)))
            own, _ = Benchmark(Experiment(inputs), math.inf), inputs.language_model  # Made before the clock starts.
            packing_seconds = timing.clock(functools.partial(own._streams, CAPO, epochs=1))
            found = own.training(CAPO)
            yield {
                "items": items,
                "annotators": annotators,
                "seconds": packing_seconds + found["seconds"],
                **{name: found[name] for name in ("pairs_per_second", "step_memory_bytes")},
            }

    def _steps(self, method: Trained) -> list[Train]:
        return [method.step(self.experiment.inputs, name) for name in self.annotators]

    def _streams(self, method: Trained, epochs: float) -> list[RowStream]:
        steps = self._steps(method)
        pairs = zip(steps, trimmed_rows(steps, self.context), strict=True)
        return [dataclasses.replace(step.optimizer.stream(rows), epochs=epochs) for step, rows in pairs]

    def _trainer(self, method: Trained) -> Trainer:
        backbone = self.experiment.subject
        return backbone.trainer(self._steps(method)[0].recipe(self.context, len(self.annotators)), backbone.frozen)

    def _runner(self) -> Runner:
        backbone = self.experiment.subject
        return backbone.runner(backbone.initial_adapter(0), interruptible=False)


PARTS: dict[str, Callable[[Benchmark], Any]] = {
    "sft": Benchmark.sft,
    "reference": Benchmark.reference,
    "decoding": Benchmark.decoding,
    "prediction": Benchmark.prediction,
    "pipeline": Benchmark.pipeline,
    "scaling": Benchmark.scaling,
}
