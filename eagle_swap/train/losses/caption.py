"""KL divergence at every token of a caption, to the original host's distribution with the class words shifted.

The target differs from the original host only in the objects that it names, so the rest of a caption is preserved.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...adapters import EncodedImages
from ...data import NegativeClassSampler, SampleSpec, compute_absent_mask, get_visible_classes
from ...inference import ClassWords, InferenceConfig, ResponseQuery, WordCandidates
from .base import LossContext, LossInputs, LossOutput, LossRequirements
from .host_loss import HostLoss, QueryResult

# No prompt has the wording of a benchmark. The values say whether SmolVLM-256M is known to give a long caption, and
# long captions have most of the wrong objects. A sample's seed selects by index, so the order must not change.
_IS_DETAILED_BY_PROMPT = {
    "Explain the scene at length.": False,
    "What is in this scene? Mention everything that you can see.": False,
    "Provide a detailed account of the scene.": True,
    "Elaborate on the elements of this picture.": False,
    "Analyze the photo in a comprehensive manner.": True,
    "What are the key elements in this picture?": True,
    "Give a thorough description of the photo.": False,
    "Tell me about this picture.": False,
}
CAPTION_PROMPTS = {
    "mixed": list(_IS_DETAILED_BY_PROMPT),
    "detailed": [prompt for prompt, is_detailed in _IS_DETAILED_BY_PROMPT.items() if is_detailed],
}
TEMPERATURE = 0.7
# The weight of a position is 1 plus this multiple of the original host's probability of a class word there.
CLASS_WORD_WEIGHT = 10
# Keeps the unlikelihood finite where the host is certain of a wrong word.
_MAX_WRONG_PROB = 0.999


class CaptionTarget(NamedTuple):
    """The arguments of `compute_caption_loss` that describe one caption and its image."""

    candidates: WordCandidates
    is_present: np.ndarray
    is_absent: np.ndarray


def compute_caption_loss(
    logits: Tensor,
    reference_logits: Tensor,
    candidates: WordCandidates,
    is_present: np.ndarray,
    is_absent: np.ndarray,
    *,
    bonus: float,
    penalty: float,
    unlikelihood_weight: float = 0.0,
) -> LossOutput:
    """Return the loss along one caption, and the expected numbers of new mentions.

    The loss is the weighted mean of the KL divergence to a target, plus the weighted sum of `-log(1 - p)`, where `p` is
    the probability at a position of starting to name an absent class that is not yet named. The gradient of the KL
    divergence stops growing with `penalty` once the target has almost no wrong words, so it cannot replace that term.

    The target multiplies the probability of a word by `exp(shift)`. A token that leads to the word with probability `q`
    therefore has its probability multiplied by `1 + q * (exp(shift) - 1)`, summed over the words that share it.

    Args:
        logits: With the trained tower, of shape `(position_count, vocabulary_size)`.
        reference_logits: The same with the original tower.
        candidates: The tokens of class words at those positions.
        is_present: Whether each word names a visible class, of shape `(word_count,)`.
        is_absent: Whether each word names only absent classes, of the same shape.
        bonus: The shift of a present class that is not yet named.
        penalty: The negated shift of an absent class.
        unlikelihood_weight: The weight of the second term.
    """
    is_right = is_present[candidates.word_indices] & ~candidates.is_named
    is_wrong = is_absent[candidates.word_indices]
    is_new_mention = candidates.is_word_start & ~candidates.is_named
    shifts = np.select([is_right, is_wrong], [bonus, -penalty]).astype(np.float32)
    positions, token_ids, completion_probs, shift_tensor, right_mask, wrong_mask = (
        torch.from_numpy(array).to(logits.device)
        for array in (
            candidates.positions,
            candidates.token_ids,
            candidates.completion_probs,
            shifts,
            is_right & is_new_mention,
            is_wrong & is_new_mention,
        )
    )
    log_probs, reference_log_probs = (values.float().log_softmax(dim=-1) for values in (logits, reference_logits))
    word_probs, reference_word_probs = (
        values[positions, token_ids].exp() * completion_probs for values in (log_probs, reference_log_probs)
    )
    factors = torch.ones_like(reference_log_probs)
    factors.index_put_((positions, token_ids), completion_probs * shift_tensor.expm1(), accumulate=True)
    target_log_probs = (reference_log_probs + factors.log()).log_softmax(dim=-1)
    weights = factors.new_ones(len(logits))
    weights.index_put_((positions,), CLASS_WORD_WEIGHT * reference_word_probs, accumulate=True)
    divergences = functional.kl_div(log_probs, target_log_probs, reduction="none", log_target=True).sum(dim=-1)
    wrong_probs = weights.new_zeros(len(logits)).index_put((positions,), word_probs * wrong_mask, accumulate=True)
    unlikelihood = -torch.log1p(-wrong_probs.clamp(max=_MAX_WRONG_PROB)).sum()
    metrics = {
        "wrong_mentions": wrong_probs.detach().sum(),
        "right_mentions": (word_probs.detach() * right_mask).sum(),
        "original_wrong_mentions": (reference_word_probs * wrong_mask).sum(),
        "original_right_mentions": (reference_word_probs * right_mask).sum(),
    }
    return LossOutput((weights * divergences).sum() / weights.sum() + unlikelihood_weight * unlikelihood, metrics)


class CaptionLoss(HostLoss[CaptionTarget]):
    """Applies `compute_caption_loss` to one caption per image, sampled from the host with its original tower."""

    requirements = LossRequirements(labels=True, host=True, reference_features=True)

    def __init__(self, context: LossContext) -> None:
        recipe = context.recipe
        super().__init__(context, InferenceConfig(max_new_tokens=recipe.caption_tokens))
        self.class_words = ClassWords.from_host(
            self.engine, context.dataset.classes, with_synonyms=recipe.caption_synonyms
        )
        self.cooccurrence_counts = NegativeClassSampler(context.dataset, context.image_indices).cooccurrence_counts

    def build_queries(self, inputs: LossInputs) -> list[tuple[ResponseQuery, CaptionTarget]]:
        assert inputs.reference_features is not None
        samples = inputs.batch.samples
        prompts, captions = self.sample_captions(inputs.reference_features.to(self.engine.runner.pixel_dtype), samples)
        word_masks = map(self.classify_words, samples, inputs.batch.labels.tolist())
        return [
            (
                ResponseQuery(image_index, prompt, [torch.tensor(caption, dtype=torch.long)]),
                CaptionTarget(self.class_words.find_candidates(caption), *masks),
            )
            for image_index, (prompt, caption, masks) in enumerate(zip(prompts, captions, word_masks))
        ]

    def score_results(self, results: Sequence[QueryResult[CaptionTarget]]) -> LossOutput:
        recipe = self.context.recipe
        outputs = [
            compute_caption_loss(
                result.logits,
                result.reference_logits,
                *result.target,
                bonus=recipe.caption_bonus,
                penalty=recipe.caption_penalty,
                unlikelihood_weight=recipe.caption_unlikelihood,
            )
            for result in results
        ]
        metrics = {name: torch.stack([output.metrics[name] for output in outputs]).sum() for name in outputs[0].metrics}
        return LossOutput(torch.stack([output.loss for output in outputs]).sum(), metrics)

    def sample_captions(
        self, features: EncodedImages, samples: Sequence[SampleSpec]
    ) -> tuple[list[str], list[tuple[int, ...]]]:
        """Return the prompt and the caption's token ids for each of `samples`, as its seed determines them."""
        rngs = [np.random.default_rng([*sample.seed, 3]) for sample in samples]
        prompts = [str(rng.choice(CAPTION_PROMPTS[self.context.recipe.caption_prompts])) for rng in rngs]
        seeds = [int(rng.integers(2**32)) for rng in rngs]
        outputs = self.engine.sample_responses(features, prompts, seeds, TEMPERATURE)
        return prompts, [output.token_ids for output in outputs]

    def classify_words(self, sample: SampleSpec, visible_labels: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return `is_present` and `is_absent` for `compute_caption_loss`.

        A head noun that is no synonym is never absent: an image without a traffic light may have another light.

        Args:
            sample: The image.
            visible_labels: The labels of the masks that cover at least one patch.
        """
        dataset, words = self.context.dataset, self.class_words.words
        visible_classes = set(get_visible_classes(dataset, sample.image_index, visible_labels))
        absent_mask = compute_absent_mask(dataset, sample.image_index, self.cooccurrence_counts)
        absent_classes = set(np.flatnonzero(absent_mask).tolist())
        is_present = [not visible_classes.isdisjoint(word.class_indices) for word in words]
        is_absent = [not word.is_head_noun and absent_classes.issuperset(word.class_indices) for word in words]
        return np.array(is_present, dtype=bool), np.array(is_absent, dtype=bool)
