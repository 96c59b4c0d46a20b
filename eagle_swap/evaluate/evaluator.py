"""The interface of the evaluators, and the comparison of each candidate with the baseline."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from ..swap import NAME, read_host_provenance
from ..tower import Provenance
from ..utils import PathLike
from .candidates import BASELINE_KEY, CandidateTower
from .environment import describe_environment
from .held_out import HeldOutComparison
from .metrics.task_result import TaskResult
from .reporting.evaluation import Evaluation
from .seed_groups import compare_seed_groups
from .tasks.base import Task

# `inference` reseeds torch with this value before each call of a host that samples.
_DECODING_SEED = 0


class Evaluator(ABC):
    """Runs tasks on a loaded model, with its current tower as the baseline and with each candidate.

    Args:
        candidates: The towers to compare with the baseline.
        host_provenances: The result of `list_host_provenances` for the model, whose images are then excluded too.

    Attributes:
        task_class: The kind of task that the evaluator runs.
        model_settings: JSON values for the protocol of every result, such as the model's `revision` and `bits`.
        model_notes: Notes on the model for every comparison.
    """

    task_class: ClassVar[type[Task]]

    def __init__(self, candidates: Sequence[CandidateTower], host_provenances: Sequence[Provenance | None]) -> None:
        self.candidates = candidates
        self.host_provenances = host_provenances
        self.model_settings: dict[str, Any] = {}
        self.model_notes: list[str] = []

    @property
    def candidate_keys(self) -> list[str]:
        """The key of each candidate, in the order of an evaluation and its `others`."""
        return [candidate.key for candidate in self.candidates]

    @abstractmethod
    def evaluate(self, task: Any) -> Evaluation:
        """Run a task of `task_class`, and compare on the images that no tower was trained or validated on.

        Returns:
            The comparison for the first candidate, with the remaining ones in `others`. Without candidates, the
            scores of the baseline.
        """

    def iter_evaluations(self, tasks: Sequence[Any]) -> Iterator[Evaluation]:
        """Yield the result of `evaluate` for each of `tasks`. A subclass may share computation among them."""
        return map(self.evaluate, tasks)

    def _compare_results(self, results: Mapping[str, TaskResult], protocol: dict[str, Any]) -> Evaluation:
        comparison = HeldOutComparison(results[BASELINE_KEY])
        protocol = {**protocol, **self.model_settings}
        if not self.candidates:
            evaluation = comparison.evaluate(None, self.host_provenances)
            _set_protocol(evaluation, protocol, None)
            return evaluation
        evaluations = []
        for candidate in self.candidates:
            tower = candidate.tower
            evaluation = comparison.evaluate(results[candidate.key], [*self.host_provenances, tower.provenance])
            tower_settings = {"tower": tower.name, "blend": candidate.blend, "label": candidate.label}
            _set_protocol(evaluation, {**protocol, **tower_settings}, tower.provenance)
            evaluations.append(evaluation)
        first, *others = evaluations
        first.notes += self.model_notes
        if others:
            first.others = others
            first.notes.insert(
                0,
                f"{len(evaluations)} towers or blends were compared. Each interval holds for one of them: the score "
                "of the best is optimistically biased, so confirm it on other images.",
            )
            first.pooled = compare_seed_groups(comparison, self.candidates, results, evaluations, self.host_provenances)
            for pooled in first.pooled or ():
                _mark_limited_run(pooled)
        return first


def _set_protocol(evaluation: Evaluation, protocol: dict[str, Any], provenance: Provenance | None) -> None:
    """Add the seeds and versions to `protocol`, and mark a limited run in the notes and beside the verdict."""
    seeds: dict[str, Any] = {"decoding": _DECODING_SEED} if protocol.get("decoding") == "host" else {}
    if provenance:
        seeds["tower"] = (provenance.training.get("recipe") or {}).get("seed")
    evaluation.protocol = {**protocol, **describe_environment(**seeds)}
    _mark_limited_run(evaluation)


def _mark_limited_run(evaluation: Evaluation) -> None:
    protocol = evaluation.protocol
    if "limit" in protocol:
        note = f"Limited to {protocol['limit']:,} of {protocol['limited_from']:,} by --limit: not a benchmark result."
        evaluation.notes.append(note)
        if evaluation.summary:
            evaluation.summary += " This is a limited run."


def list_host_provenances(
    model: PathLike, codebase: str | None = None, model_base: str | None = None
) -> list[Provenance | None]:
    """Return `[provenance]` for a swapped model, `[None]` if its tower has none, and `[]` for an original model."""
    provenance = read_host_provenance(model, codebase, model_base)
    is_swapped = (Path(model).expanduser() / NAME).is_file()
    return [provenance] if provenance or is_swapped else []
