"""Binary cross-entropy on yes/no questions about classes, balanced so that a prior for a class cannot lower it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch.nn import functional

from ...data import NegativeClassSampler, SampleSpec, compute_absent_mask, get_visible_classes
from ...errors import ConfigError
from ...inference import ResponseQuery, normalize_first_token_logits
from ...utils import add_indefinite_article
from .base import LossContext, LossInputs, LossOutput, LossRequirements
from .host_loss import HostLoss, QueryResult

# No template has the wording of a benchmark or of validation.
QUESTION_TEMPLATES = [
    "Can you see {}?",
    "Does this picture contain {}?",
    "Does the scene include {}?",
    "Is {} visible here?",
    "Do you notice {} anywhere?",
    "Would you say that this shows {}?",
]
DRAWS_PER_ANSWER = 3
# Gives a nonzero weight to absent classes that never co-occur with the present ones.
_SMOOTHING = 0.01


class PresenceQuestion(NamedTuple):
    """One question, with its weight in the loss."""

    prompt: str
    class_index: int
    is_present: bool
    weight: float


class PresenceLoss(HostLoss[PresenceQuestion]):
    """Scores the log odds of "yes" against "no" at the first token.

    Over the training images, each class has the same expected weight of "yes" as of "no" questions.

    Raises:
        ConfigError: If the host's tokenizer has no single token for "yes" or for "no".
    """

    requirements = LossRequirements(labels=True, host=True)

    def __init__(self, context: LossContext) -> None:
        super().__init__(context)
        if not (self.engine.generator.yes_token_ids and self.engine.generator.no_token_ids):
            raise ConfigError(
                "The `presence` loss needs single tokens for 'yes' and 'no', which this host's tokenizer lacks. "
                "Set the recipe's `presence` to 0."
            )
        self.cooccurrence_counts = NegativeClassSampler(context.dataset, context.image_indices).cooccurrence_counts
        totals = np.zeros((2, len(context.dataset.classes)))
        for image_index in context.image_indices:
            totals += self._compute_unbalanced_weights(image_index)
        # A class that is never present, or never absent, cannot be balanced and gets no question.
        is_balanced = (totals > 0).all(axis=0)
        self.class_scales = np.divide(totals[0], totals, out=np.zeros_like(totals), where=is_balanced)

    def build_queries(self, inputs: LossInputs) -> list[tuple[ResponseQuery, PresenceQuestion]]:
        questions_by_image = map(self.sample_questions, inputs.batch.samples, inputs.batch.labels.tolist())
        return [
            (ResponseQuery(image_index, question.prompt), question)
            for image_index, questions in enumerate(questions_by_image)
            for question in questions
        ]

    def score_results(self, results: Sequence[QueryResult[PresenceQuestion]]) -> LossOutput:
        generator = self.engine.generator
        log_probs = normalize_first_token_logits([result.logits for result in results])
        yes_log_probs, no_log_probs = (
            log_probs[:, token_ids].logsumexp(dim=1) for token_ids in (generator.yes_token_ids, generator.no_token_ids)
        )
        questions = [result.target for result in results]
        targets = log_probs.new_tensor([question.is_present for question in questions])
        weights = log_probs.new_tensor([question.weight for question in questions])
        margins = yes_log_probs - no_log_probs
        return LossOutput(functional.binary_cross_entropy_with_logits(margins, targets, weights, reduction="sum"))

    def sample_questions(self, sample: SampleSpec, visible_labels: Sequence[int]) -> list[PresenceQuestion]:
        """Return the questions on `sample`, as its seed determines them. Their weights sum to about 1 on average.

        Args:
            sample: The image.
            visible_labels: The labels of the masks that cover at least one patch.
        """
        dataset = self.context.dataset
        yes_weights, no_weights = self._compute_unbalanced_weights(sample.image_index) * self.class_scales / 2
        visible_classes = get_visible_classes(dataset, sample.image_index, visible_labels)
        yes_weights[np.setdiff1d(dataset.present(sample.image_index), visible_classes)] = 0
        rng = np.random.default_rng([*sample.seed, 4])
        return [
            PresenceQuestion(self._sample_prompt(dataset.classes[class_index], rng), class_index, is_present, weight)
            for is_present, weights in ((True, yes_weights), (False, no_weights))
            for class_index, weight in _sample_systematically(weights, rng).items()
        ]

    def _compute_unbalanced_weights(self, image_index: int) -> np.ndarray:
        """Return shape `(2, class_count)`: "yes" weights favor rare classes, and "no" weights co-occurring ones."""
        dataset, counts = self.context.dataset, self.cooccurrence_counts
        present_labels = dataset.present(image_index)
        image_counts = counts.diagonal()[present_labels].clip(min=1)
        weights = np.zeros((2, len(counts)))
        weights[0, present_labels] = image_counts**-0.5 / (image_counts**-0.5).sum()
        conditional_probs = (counts[present_labels] / image_counts[:, None]).max(axis=0, initial=0)
        weights[1] = np.where(compute_absent_mask(dataset, image_index, counts), conditional_probs + _SMOOTHING, 0)
        return weights

    def _sample_prompt(self, class_name: str, rng: np.random.Generator) -> str:
        question = rng.choice(QUESTION_TEMPLATES).format(add_indefinite_article(class_name))
        return self.engine.runner.question_template.format(question=question) if rng.random() < 0.5 else question


def _sample_systematically(weights: np.ndarray, rng: np.random.Generator) -> dict[int, float]:
    """Return up to `DRAWS_PER_ANSWER` indices, with new weights whose expected values are `weights`."""
    if not weights.any():
        return {}
    cumulative_weights = weights.cumsum()
    stride = cumulative_weights[-1] / DRAWS_PER_ANSWER
    offsets = (np.arange(DRAWS_PER_ANSWER) + rng.random()) * stride
    indices, draw_counts = np.unique(cumulative_weights.searchsorted(offsets, side="right"), return_counts=True)
    return dict(zip(indices.tolist(), (draw_counts * stride).tolist()))
