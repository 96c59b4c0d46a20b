"""KL divergence between the host's first-token distributions with the original and with the trained tower.

Without it, the ranking loss also trains the tower to make the host answer with short lists of names.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from torch.nn import functional

from ...data import SampleSpec
from ...inference import ResponseQuery, normalize_first_token_logits
from .base import LossInputs, LossOutput, LossRequirements
from .host_loss import HostLoss, QueryResult

# No prompt is a yes/no question or has the wording of a benchmark.
OPEN_ENDED_PROMPTS = [
    "Tell me about this picture.",
    "Give a thorough description of the photo.",
    "What can you see?",
    "Explain the scene at length.",
    "Caption this.",
    "Summarise the image briefly.",
    "What is unusual about it?",
    "Write a short story about this.",
]
SHORT_ANSWER_PROMPTS = [
    "What time of day is it?",
    "Which colour stands out?",
    "How many people can be seen?",
    "What does it say?",
]


class FirstTokenKLLoss(HostLoss[None]):
    """Evaluates three prompts on every second sample, which halves the cost, and counts each such sample twice."""

    requirements = LossRequirements(host=True, reference_features=True)

    def build_queries(self, inputs: LossInputs) -> list[tuple[ResponseQuery, None]]:
        return [
            (ResponseQuery(image_index, prompt), None)
            for image_index, sample in enumerate(inputs.batch.samples)
            if _is_selected(sample)
            for prompt in self._sample_prompts(sample)
        ]

    def score_results(self, results: Sequence[QueryResult[None]]) -> LossOutput:
        log_probs = normalize_first_token_logits([result.logits for result in results])
        reference_log_probs = normalize_first_token_logits([result.reference_logits for result in results])
        divergence = functional.kl_div(log_probs, reference_log_probs, reduction="batchmean", log_target=True)
        return LossOutput(2 * len({result.query.image_index for result in results}) * divergence)

    def _sample_prompts(self, sample: SampleSpec) -> list[str]:
        rng = np.random.default_rng([*sample.seed, 2])
        short_answer_prompt = self.engine.runner.question_template.format(question=rng.choice(SHORT_ANSWER_PROMPTS))
        return [*rng.choice(OPEN_ENDED_PROMPTS, 2, replace=False).tolist(), short_answer_prompt]


def _is_selected(sample: SampleSpec) -> bool:
    """Select by the bit parity of the sample's position, which balances micro-batches and processes alike."""
    return bin(sample.seed[-1]).count("1") % 2 == 0
