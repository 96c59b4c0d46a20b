"""Estimates the duration of the acceptance check, for the plan."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median

import numpy as np
import torch

from ..adapters import EncodedImages
from ..evaluate import MIN_IMAGE_COUNT, RelativeGenerationTask
from ..inference import InferenceEngine
from .acceptance_check import MAX_IMAGE_COUNT, build_tasks, get_skip_reason
from .acceptance_evaluator import get_generation_batch_size
from .throughput import ThroughputEstimate
from .validation import Validator

# The original tower and the exported one. A last step that is not the exported one is not known in advance.
_TOWER_COUNT = 2
_TIMED_TOKEN_COUNT = 6


@dataclass(frozen=True)
class AcceptanceCost:
    """The measured cost of the acceptance check, in seconds per image on one process.

    Attributes:
        tower_seconds: The time for one tower's trainable blocks and for its answers.
        frozen_seconds: The time for the frozen blocks, which all towers share.
        cache_capacity: The number of validation images for which the output of the frozen blocks is cached.
        world_size: The number of processes among which the images are sharded.
    """

    tower_seconds: float
    frozen_seconds: float
    cache_capacity: int
    world_size: int = 1

    def estimate_seconds(self, validation_image_count: int) -> float:
        """Return the wall-clock duration of the check, which is 0 if there are too few images for it to run."""
        if validation_image_count < MIN_IMAGE_COUNT:
            return 0.0
        miss_fraction = max(0, 1 - self.cache_capacity / validation_image_count)
        local_image_count = math.ceil(min(validation_image_count, MAX_IMAGE_COUNT) / self.world_size)
        return local_image_count * (miss_fraction * self.frozen_seconds + _TOWER_COUNT * self.tower_seconds)


def sum_acceptance_costs(costs: Sequence[AcceptanceCost], cache_capacity: int) -> AcceptanceCost:
    """Return the cost of checking one host after the other, with `cache_capacity` cached images for each."""
    return AcceptanceCost(
        sum(cost.tower_seconds for cost in costs),
        sum(cost.frozen_seconds for cost in costs),
        cache_capacity,
        costs[0].world_size,
    )


@torch.no_grad()
def measure_acceptance_cost(validator: Validator, throughput: ThroughputEstimate) -> AcceptanceCost | None:
    """Time the host on one validation image, or return None if the check will generate no answer.

    Only one tile is encoded, and repeated for the image's other tiles. No process communicates.
    """
    if (
        validator.host_evaluator is None
        or not validator.source.as_stored
        or len(validator.image_indices) < MIN_IMAGE_COUNT
    ):
        return None
    train_step, runner = validator.source.train_step, validator.host_evaluator.runner
    image = validator.dataset.load_image(validator.image_indices[0])
    processed_image = runner.preprocess_image(image, split_tiles=train_step.tiles)
    untiled_images = [runner.preprocess_image(image, split_tiles=False)]
    if train_step.device_config.is_gpu:  # A single tile, or the first call, would measure mostly overhead.
        untiled_images *= validator.host_evaluator.get_engine().image_batch_size
        runner.encode_images(untiled_images)
    start_time = _get_synchronized_time(validator)
    tile_states = runner.encode_images(untiled_images).hidden_states[0][:1]
    tile_seconds = (_get_synchronized_time(validator) - start_time) / sum(image.tile_count for image in untiled_images)
    encoded = EncodedImages([processed_image], [tile_states.expand(processed_image.tile_count, -1, -1)])
    tasks = build_tasks(validator.dataset, validator.image_indices[:1])
    generation_seconds = sum(_measure_generation_seconds(validator, task, encoded) for task in tasks)

    world_size = train_step.distributed_context.world_size
    if throughput.frozen_copy_seconds_per_image is not None:
        return AcceptanceCost(generation_seconds + throughput.frozen_copy_seconds_per_image, 0.0, 0, world_size)
    trainable_fraction = 1 - train_step.encoder.trainable_blocks.start / train_step.base.active_block_count
    tower_seconds = generation_seconds + trainable_fraction * tile_seconds * processed_image.tile_count
    return AcceptanceCost(tower_seconds, throughput.frozen_seconds_per_image, throughput.cache_capacity, world_size)


def describe_acceptance_check(validator: Validator) -> str | None:
    """Return the plan's line on the check, or None for a base that cannot be prompted."""
    if validator.host_evaluator is None:
        return None
    if skip_reason := get_skip_reason(validator):
        return f"yes/no answers only. {skip_reason}"
    image_count = min(len(validator.image_indices), MAX_IMAGE_COUNT)
    return f"yes/no answers, and captions and other questions on {image_count:,} held-out images"


def _measure_generation_seconds(validator: Validator, task: RelativeGenerationTask, encoded: EncodedImages) -> float:
    """Return the time per image for `task`, extrapolated from the first tokens on copies of one `encoded` image."""
    evaluator = validator.host_evaluator
    assert evaluator is not None
    engine = evaluator.get_engine(task)
    batch_size = get_generation_batch_size(engine, encoded.images[0].tile_count)
    config = replace(engine.config, max_new_tokens=_TIMED_TOKEN_COUNT)
    short_engine = InferenceEngine(engine.runner, config, token_budget=engine.token_budget)
    prompts = [request.prompt for request in evaluator.build_requests(task)]
    if not validator.source.device_config.is_gpu:  # More prompts would take longer, at the same time per image.
        batch_size = min(batch_size, math.ceil(engine.image_batch_size / len(prompts)))
    step_times: list[float] = []
    output_layer = engine.runner.language_model.get_output_embeddings()
    with output_layer.register_forward_hook(lambda *_: step_times.append(_get_synchronized_time(validator))):
        start_time = _get_synchronized_time(validator)
        short_engine.generate(encoded.select([0] * batch_size), [prompts] * batch_size)
        seconds = _get_synchronized_time(validator) - start_time
    if len(step_times) >= _TIMED_TOKEN_COUNT:  # Otherwise all answers ended before the limit.
        remaining_step_count = len(step_times) * (task.max_new_tokens / _TIMED_TOKEN_COUNT - 1)
        seconds += remaining_step_count * median(np.diff(step_times).tolist())
    return seconds / batch_size


def _get_synchronized_time(validator: Validator) -> float:
    validator.source.device_config.synchronize()
    return time.perf_counter()
