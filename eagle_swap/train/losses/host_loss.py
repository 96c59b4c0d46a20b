"""The base of losses that read the host's logits. All of them share one forward pass over each image's prefix."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ...adapters import EncodedImages
from ...inference import InferenceConfig, InferenceEngine, ResponseQuery
from .base import Loss, LossContext, LossInputs, LossOutput, create_zero_loss

Target = TypeVar("Target")
_RESULTS_KEY = "host_query_results"
_NO_LOGITS = torch.empty(0)


@dataclass
class QueryResult(Generic[Target]):
    """One query of a loss. The logits are empty until the forward pass has run.

    Attributes:
        query: The prompt and its responses.
        target: What the loss needs to score the logits.
        logits: With the trained tower.
        reference_logits: With the original tower, if the loss requires `reference_features`.
    """

    query: ResponseQuery
    target: Target
    logits: Tensor = _NO_LOGITS
    reference_logits: Tensor = _NO_LOGITS


class HostLoss(Loss, Generic[Target]):
    """A subclass implements `build_queries` and `score_results`, and its `requirements` include `host`."""

    def __init__(self, context: LossContext, inference_config: InferenceConfig | None = None) -> None:
        super().__init__(context)
        assert context.runner is not None
        self.engine = InferenceEngine(context.runner, inference_config)

    @abstractmethod
    def build_queries(self, inputs: LossInputs) -> list[tuple[ResponseQuery, Target]]:
        """Return the queries on the images of `inputs`, each with its target. The list may be empty."""

    @abstractmethod
    def score_results(self, results: Sequence[QueryResult[Target]]) -> LossOutput:
        """Return the loss, summed over the images, from at least one result."""

    def prepare(self, inputs: LossInputs) -> None:
        results_by_loss = inputs.shared_results.setdefault(_RESULTS_KEY, {})
        if self not in results_by_loss:
            results_by_loss[self] = [QueryResult(query, target) for query, target in self.build_queries(inputs)]

    def forward(self, inputs: LossInputs) -> LossOutput:
        """Run the pending queries of every prepared loss, and score those of this one."""
        self.prepare(inputs)
        results_by_loss: dict[Loss, list[QueryResult[Any]]] = inputs.shared_results[_RESULTS_KEY]
        pending_results = [
            (result, loss.requirements.reference_features)
            for loss, results in results_by_loss.items()
            for result in results
            if not len(result.logits)
        ]
        if results := [result for result, needs_reference in pending_results if needs_reference]:
            assert inputs.reference_features is not None
            with torch.no_grad():
                for result, logits in zip(results, self._compute_logits(inputs.reference_features, results)):
                    result.reference_logits = logits
        if results := [result for result, _ in pending_results]:
            for result, logits in zip(results, self._compute_logits(inputs.features, results)):
                result.logits = logits
        own_results = results_by_loss[self]
        return self.score_results(own_results) if own_results else LossOutput(create_zero_loss(inputs.features))

    def _compute_logits(self, features: EncodedImages, results: Sequence[QueryResult[Any]]) -> list[Tensor]:
        queries = [result.query for result in results]
        return self.engine.compute_query_logits(features.to(self.engine.runner.pixel_dtype), queries)
