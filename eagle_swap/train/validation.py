"""Scores the tower under training on the validation split, through the evaluators of `eval`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch

from ..data import DatasetSplit
from ..evaluate import (
    BASELINE_KEY,
    EmbeddingTask,
    Evaluation,
    GenerationOptions,
    HostEvaluator,
    ObjectPresenceTask,
    TaskResult,
    TowerEvaluator,
    ValidationTask,
    compare_paired,
    get_task_class,
)
from .acceptance import find_regressed_metrics
from .checkpointing import FORMAT_VERSION
from .train_step import TrainStep
from .validation_encoder import TrainingTowerSource


class ValidationOutput(NamedTuple):
    """The result of one validation.

    Attributes:
        rows: JSON values, from which the scores can be computed again after a resume.
        token_cosine: The mean cosine similarity between the tower's tokens and those of the original tower.
    """

    rows: list[Any]
    token_cosine: float


class Validator:
    """Runs the task `object-presence` if the host can be prompted, and otherwise `masks`.

    The images are sharded among the processes, so every process must call `run_validation`.

    Args:
        train_step: Holds the tower under training, and the host.
        split: The validation images.
        format_version: The checkpoint format in which the run started. Its saved scores must remain comparable, so
            format 1 does not round a tower to its host's dtypes, and formats 1 and 2 request a short answer.

    Attributes:
        task: Defines the metrics by which a checkpoint is selected and accepted.
        host_evaluator: Runs the host in the view of `train_step`. None if there is no host that can be prompted.
    """

    def __init__(self, train_step: TrainStep, split: DatasetSplit, format_version: int = FORMAT_VERSION) -> None:
        self.dataset = split.validation_dataset
        self.image_indices = split.validation_indices
        self.source = TrainingTowerSource(train_step, self.dataset, self.image_indices, as_stored=format_version > 1)
        self.task: ValidationTask
        self.host_evaluator: HostEvaluator | None = None
        if train_step.runner is None:
            task_class = get_task_class("masks")
            assert issubclass(task_class, ValidationTask)
            self.task = task_class(self.dataset, self.image_indices)
        else:
            self.task = ObjectPresenceTask(self.dataset, self.image_indices, instructs_yes_no=format_version > 2)
            self.host_evaluator = HostEvaluator(train_step.runner, GenerationOptions(tiles=train_step.tiles))
            self.host_evaluator.get_engine(self.task)  # measures the free GPU memory before training fills it

    @property
    def subject(self) -> str:
        """What is measured, as messages and tower files name it."""
        return self.task.subject

    @torch.no_grad()
    def run_validation(self) -> ValidationOutput:
        """Run the task with the tower's current weights. Every process returns the same output."""
        rows = self._compute_rows()
        token_cosine = self.source.train_step.distributed_context.run_on_main_process(self.source.compute_token_cosine)
        return ValidationOutput(rows, token_cosine)

    def score_rows(self, rows: Sequence[Any]) -> TaskResult:
        """Score the `rows` of one validation."""
        return self.task.score_rows(rows)

    def compare_rows(self, baseline_rows: Sequence[Any], tuned_rows: Sequence[Any]) -> Evaluation:
        """Compare two validations by the rule of `eval`."""
        return compare_paired(self.task.score_rows(baseline_rows), self.task.score_rows(tuned_rows))

    def find_regressions(self, baseline_rows: Sequence[Any], tuned_rows: Sequence[Any]) -> list[str]:
        """Return the metrics of `task` that are significantly worse in `tuned_rows`."""
        return find_regressed_metrics(self.compare_rows(baseline_rows, tuned_rows), self.task)

    def _compute_rows(self) -> list[Any]:
        task = self.task
        if isinstance(task, EmbeddingTask):
            return TowerEvaluator(self.source).compute_rows(task)[BASELINE_KEY].rows[0]
        assert self.host_evaluator is not None and isinstance(task, ObjectPresenceTask)
        context = self.source.train_step.distributed_context
        batches = (
            (encoded, [task.request_indices[sample.image_index] for sample in batch.samples])
            for batch, encoded in self.source.iter_host_features(context.select_shard(self.image_indices.tolist()))
        )
        shards = context.all_gather_object(self.host_evaluator.generate_from_features(task, batches))
        return task.build_rows(list(chain(*shards)))
