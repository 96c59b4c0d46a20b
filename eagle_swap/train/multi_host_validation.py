"""Validation and the acceptance check of one tower on each of several hosts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..data import DatasetSplit
from ..evaluate import Evaluation, TaskResult, compare_paired
from ..utils import logger
from .acceptance_check import AcceptanceResult, combine_host_results, run_acceptance_check
from .acceptance_evaluator import ValidatedTower
from .multi_host import MultiHostTrainStep
from .validation import ValidationOutput, Validator


class MultiHostValidator(Validator):
    """Holds one `Validator` per host. Its rows are a list with the rows of each, and its attributes the first one's.

    A score is the mean over the hosts, and a regression on any one host counts.
    """

    def __init__(self, train_step: MultiHostTrainStep, split: DatasetSplit, format_version: int) -> None:
        self.train_step = train_step
        self.labels = [host.label for host in train_step.hosts]
        self.validators = [Validator(train_step, split, format_version) for _ in self._activate_each_host()]
        first = self.validators[0]
        self.dataset, self.image_indices, self.task = first.dataset, first.image_indices, first.task
        self.source, self.host_evaluator = first.source, first.host_evaluator

    def run_validation(self) -> ValidationOutput:
        outputs = [self.validators[index].run_validation() for index in self._activate_each_host()]
        token_cosine = float(np.min([output.token_cosine for output in outputs]))  # NaN if any is
        return ValidationOutput([output.rows for output in outputs], token_cosine)

    def score_rows(self, rows: Sequence[Any]) -> TaskResult:
        """Return the mean of each metric over the hosts, and each host's selection metrics as `<host>/<metric>`."""
        results = [self.task.score_rows(host_rows) for host_rows in rows]

        def compute_metrics(weights: np.ndarray) -> dict[str, np.ndarray]:
            host_weights = np.split(weights, len(results), axis=1)  # every host is asked the same questions
            host_metrics = [result.metrics(part) for result, part in zip(results, host_weights)]
            metrics = {name: np.mean([values[name] for values in host_metrics], axis=0) for name in host_metrics[0]}
            for label, values in zip(self.labels, host_metrics):
                metrics.update({f"{label}/{spec.name}": values[spec.name] for spec in self.task.selection_metrics})
            return metrics

        return replace(self.task.score_rows([row for host_rows in rows for row in host_rows]), metrics=compute_metrics)

    def compare_rows(self, baseline_rows: Sequence[Any], tuned_rows: Sequence[Any]) -> Evaluation:
        comparison = compare_paired(self.score_rows(baseline_rows), self.score_rows(tuned_rows))
        comparison.notes.append(f"A score without a host's name is the mean over {', '.join(self.labels)}.")
        return comparison

    def find_regressions(self, baseline_rows: Sequence[Any], rows: Sequence[Any]) -> list[str]:
        return [
            f"{label}/{metric}"
            for label, validator, *host_rows in zip(self.labels, self.validators, baseline_rows, rows)
            for metric in validator.find_regressions(*host_rows)
        ]

    def run_acceptance_checks(
        self, baseline: ValidatedTower, towers: Mapping[int, ValidatedTower]
    ) -> dict[int, AcceptanceResult]:
        """Call `run_acceptance_check` for each host, and combine the results of each tower."""
        host_results = {}
        for index in self._activate_each_host():
            logger.info(f"Checking {self.labels[index]}")
            host_results[self.labels[index]] = run_acceptance_check(
                self.validators[index],
                baseline._replace(rows=baseline.rows[index]),
                {step: tower._replace(rows=tower.rows[index]) for step, tower in towers.items()},
            )
        return {
            step: combine_host_results({label: results[step] for label, results in host_results.items()})
            for step in towers
        }

    def _activate_each_host(self) -> Iterator[int]:
        """Yield the index of each host while it is active, and then activate the first again."""
        for index in range(self.train_step.host_count):
            self.train_step.activate_host(index)
            yield index
        self.train_step.activate_host(0)
