"""Scores class names as a host's answer to a naming question, for the ranking loss and for saliency maps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..adapters import EncodedImages
from .engine import InferenceEngine
from .scoring import ResponseQuery, build_continuation_query, sum_token_log_probs

QUESTION = "Name one object in the photo."
RESPONSE_PREFIX = " This is an image of a"


class ClassNameScorer:
    """The score of a class is the log-probability of its name after `RESPONSE_PREFIX`, in answer to `QUESTION`."""

    def __init__(self, engine: InferenceEngine, class_names: Sequence[str]) -> None:
        self.engine = engine
        tokenizer = engine.runner.tokenizer
        self.response_prefix_ids = tokenize_in_context(tokenizer, "Answer:", RESPONSE_PREFIX)
        self.name_ids = [
            tokenize_in_context(tokenizer, RESPONSE_PREFIX, f" {name}").to(engine.runner.device) for name in class_names
        ]

    def compute_scores(self, encoded: EncodedImages, class_indices: Sequence[Sequence[int]]) -> list[Tensor]:
        """Return, for each image, the differentiable scores of the classes that `class_indices` lists for it."""
        queries = [self.build_query(image_index, indices) for image_index, indices in enumerate(class_indices)]
        return list(map(self.score_logits, self.engine.compute_query_logits(encoded, queries), class_indices))

    def build_query(self, image_index: int, class_indices: Sequence[int]) -> ResponseQuery:
        """Return the query whose logits `score_logits` needs."""
        name_ids = [self.name_ids[index] for index in class_indices]
        return build_continuation_query(image_index, QUESTION, name_ids, self.response_prefix_ids)

    def score_logits(self, logits: Tensor, class_indices: Sequence[int]) -> Tensor:
        """Return the scores of one image, `(class_count,)`."""
        return sum_token_log_probs(logits, [self.name_ids[index] for index in class_indices])


def tokenize_in_context(tokenizer: Any, context: str, text: str) -> Tensor:
    """Return the token ids of `text` after `context`, which differ from those at the start of a string."""
    context_ids, all_ids = (
        tokenizer(part, add_special_tokens=False)["input_ids"] for part in (context, context + text)
    )
    return torch.tensor(all_ids[len(context_ids) :], dtype=torch.long)
