"""Pairwise ranking: the frozen host should give a present class a higher log-probability than an absent one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...data import NegativeClassSampler, SampleSpec, get_visible_classes
from ...inference import ClassNameScorer, ResponseQuery
from .base import LossContext, LossInputs, LossOutput, LossRequirements
from .host_loss import HostLoss, QueryResult

MAX_POSITIVE_COUNT = 8
MAX_NEGATIVE_COUNT = 24


class ClassSelection(NamedTuple):
    """The indices of the classes that are ranked on one image."""

    positives: list[int]
    negatives: list[int]


def compute_ranking_loss(positive_log_probs: Tensor, negative_log_probs: Tensor, margin: float) -> Tensor:
    """Return the mean of `softplus(margin - (positive - negative))` over all pairs of classes.

    Args:
        positive_log_probs: Log-probabilities of the classes in the image, of shape `(positive_count,)`.
        negative_log_probs: Log-probabilities of absent classes, of shape `(negative_count,)`.
        margin: Target difference between a positive and a negative log-probability, in nats.
    """
    differences = positive_log_probs[:, None] - negative_log_probs[None, :]
    return functional.softplus(margin - differences).mean()


class ClassRankingLoss(HostLoss[ClassSelection]):
    """Applies `compute_ranking_loss` to the host's log-probabilities of class names."""

    requirements = LossRequirements(labels=True, host=True)

    def __init__(self, context: LossContext) -> None:
        super().__init__(context)
        self.scorer = ClassNameScorer(self.engine, context.dataset.classes)
        self.negative_sampler = NegativeClassSampler(context.dataset, context.image_indices)

    def build_queries(self, inputs: LossInputs) -> list[tuple[ResponseQuery, ClassSelection]]:
        selections = map(self.select_classes, inputs.batch.samples, inputs.batch.labels.tolist())
        return [
            (self.scorer.build_query(image_index, selection.positives + selection.negatives), selection)
            for image_index, selection in enumerate(selections)
            if selection.positives
        ]

    def score_results(self, results: Sequence[QueryResult[ClassSelection]]) -> LossOutput:
        losses = []
        for result in results:
            positives, negatives = result.target
            log_probs, count = self.scorer.score_logits(result.logits, positives + negatives), len(positives)
            losses.append(compute_ranking_loss(log_probs[:count], log_probs[count:], self.context.recipe.margin))
        return LossOutput(torch.stack(losses).sum())

    def select_classes(self, sample: SampleSpec, visible_labels: list[int]) -> ClassSelection:
        """Return the positive and the negative classes of `sample`. Both lists are empty if either would be.

        Positives are the present classes that are not cropped out, rarest first. Negatives are absent classes, sampled
        by their co-occurrence with the present ones.

        Args:
            sample: The image. Its seed determines the negatives.
            visible_labels: The labels of the masks that cover at least one patch.
        """
        candidates = get_visible_classes(self.context.dataset, sample.image_index, visible_labels)
        positives = sorted(candidates, key=self.negative_sampler.image_counts.__getitem__)[:MAX_POSITIVE_COUNT]
        rng = np.random.default_rng([*sample.seed, 1])
        negatives = self.negative_sampler.sample_negatives(sample.image_index, MAX_NEGATIVE_COUNT, rng).tolist()
        return ClassSelection(positives, negatives) if positives and negatives else ClassSelection([], [])
