"""Chooses the micro-batch size and measures the time per image."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import mean

from ..data import BatchLoader, DatasetSplit, ImageBatch, SampleSpec
from ..runtime import measure_peak_memory_fraction
from .micro_batch import find_micro_batch_size, iter_micro_batch_sizes
from .train_step import TrainStep
from .view import TileStatistics

# Limits the product of a micro-batch's tokens and the blocks with gradients, where it exceeds the tile batch size.
_MAX_CPU_ACTIVATION_TOKENS = 40_000
# A trial of this length averages out noise, and is not repeated.
_LONG_TRIAL_SECONDS = 3.0


@dataclass(frozen=True)
class ThroughputEstimate:
    """The measured speed of one process, for an image with the mean number of tiles.

    Attributes:
        micro_batch_size: The number of images in one forward and backward computation.
        uncached_seconds_per_image: The time per image if the frozen blocks are run.
        cached_seconds_per_image: The time per image if their output is in the feature cache.
        cache_capacity: The number of views that the feature cache holds.
        frozen_copy_seconds_per_image: The time per image of the separate tower that validation runs, if it needs one.
    """

    micro_batch_size: int
    uncached_seconds_per_image: float
    cached_seconds_per_image: float
    cache_capacity: int
    frozen_copy_seconds_per_image: float | None = None

    @property
    def frozen_seconds_per_image(self) -> float:
        return self.uncached_seconds_per_image - self.cached_seconds_per_image

    def add_seconds_per_image(self, seconds: float) -> ThroughputEstimate:
        """Return the estimate with a further cost per image, which the cache does not save."""
        return replace(
            self,
            uncached_seconds_per_image=self.uncached_seconds_per_image + seconds,
            cached_seconds_per_image=self.cached_seconds_per_image + seconds,
        )

    def estimate_training_seconds(self, sample_count: int, view_count: float, validation_image_count: int) -> float:
        """Return the time that one process needs for `sample_count` samples of `view_count` distinct views."""
        view_count = min(sample_count, view_count)
        # The validation images enter the cache first.
        cached_view_fraction = min(1, max(0, self.cache_capacity - validation_image_count) / max(1, view_count))
        cache_miss_count = sample_count - (sample_count - view_count) * cached_view_fraction
        return cache_miss_count * self.frozen_seconds_per_image + sample_count * self.cached_seconds_per_image

    def estimate_validation_seconds(self, validation_count: int, image_count: int) -> float:
        """Return the time that one process needs for `validation_count` validations of `image_count` images."""
        sample_count = validation_count * image_count
        if self.frozen_copy_seconds_per_image is None:
            cache_hit_count = max(0, validation_count - 1) * min(image_count, self.cache_capacity)
            frozen_seconds = (sample_count - cache_hit_count) * self.frozen_seconds_per_image
        else:
            frozen_seconds = sample_count * self.frozen_copy_seconds_per_image
        # A validation sample has no backward computation, and takes about half as long.
        return frozen_seconds + sample_count * self.cached_seconds_per_image / 2


def sum_throughputs(estimates: Sequence[ThroughputEstimate], namespace_count: int) -> ThroughputEstimate:
    """Return the estimate for an image that passes through each host, and has `namespace_count` cache entries."""
    copy_seconds = [estimate.frozen_copy_seconds_per_image for estimate in estimates]
    return ThroughputEstimate(
        min(estimate.micro_batch_size for estimate in estimates),
        sum(estimate.uncached_seconds_per_image for estimate in estimates),
        sum(estimate.cached_seconds_per_image for estimate in estimates),
        min(estimate.cache_capacity for estimate in estimates) // namespace_count,
        sum(filter(None, copy_seconds)) or None,
    )


def measure_throughput(
    train_step: TrainStep,
    split: DatasetSplit,
    per_device_batch_size: int,
    tile_statistics: TileStatistics,
    host_index: int = 0,
) -> ThroughputEstimate:
    """Choose the micro-batch size and time it. Sets `train_step.encoder.checkpointing`, and changes no weight."""
    encoder, device_config = train_step.encoder, train_step.device_config
    loader = train_step.build_loader(split.train_dataset, training=True)
    micro_batch_size = _choose_micro_batch_size(
        train_step, loader, split, per_device_batch_size, tile_statistics, host_index
    )

    def run_backward(batch: ImageBatch) -> None:
        train_step.backward([batch], len(batch.samples))
        train_step.optimizer.zero_grad()

    def fill_cache(batch: ImageBatch) -> None:
        encoder.clear_cache()
        with device_config.autocast():
            encoder.run_frozen_blocks(batch.to(device_config.device), train_step.dataset.name)

    def measure_seconds(function: Callable[[ImageBatch], None], batch: ImageBatch) -> float:
        """Return the minimum of two trials, so that one slow trial does not shorten the run, or that of a long one."""
        trial_seconds = []
        for _ in range(2):
            start_time = time.perf_counter()
            function(batch)
            device_config.synchronize()
            trial_seconds.append(time.perf_counter() - start_time)
            if trial_seconds[-1] > _LONG_TRIAL_SECONDS:
                break
        return min(trial_seconds)

    positions = range(micro_batch_size, 2 * micro_batch_size)
    start_time = time.perf_counter()
    batch = _load_probe_batch(loader, split, positions, host_index, tile_statistics.median_image_index)
    loading_seconds = time.perf_counter() - start_time if train_step.tiles else 0.0
    frozen_seconds = measure_seconds(fill_cache, batch)
    if not encoder.cache_capacity:  # Nothing was cached, so the following trials include the frozen blocks.
        frozen_seconds = 0.0
    cached_seconds = measure_seconds(run_backward, batch)
    if len(batch.samples) == 1:  # A loss may apply to every second position only, and this sample has position 1.
        other_batch = replace(batch, samples=[batch.samples[0]._replace(seed=(0, 0))])
        cached_seconds = mean([cached_seconds, measure_seconds(run_backward, other_batch)])

    def to_seconds_per_image(batch_seconds: float) -> float:
        if device_config.num_workers:
            batch_seconds = max(batch_seconds, loading_seconds / device_config.num_workers)
        else:
            batch_seconds += loading_seconds
        return batch_seconds / max(1, len(batch.pixels)) * tile_statistics.mean_count

    return ThroughputEstimate(
        micro_batch_size,
        to_seconds_per_image(frozen_seconds + cached_seconds),
        to_seconds_per_image(cached_seconds),
        encoder.cache_capacity,
    )


def _choose_micro_batch_size(
    train_step: TrainStep,
    loader: BatchLoader,
    split: DatasetSplit,
    per_device_batch_size: int,
    tile_statistics: TileStatistics,
    host_index: int,
) -> int:
    """Return a size that suits images with the maximum number of tiles, and set `train_step.encoder.checkpointing`."""
    encoder, device_config = train_step.encoder, train_step.device_config
    tile_count = tile_statistics.max_count
    max_size = max(1, encoder.tile_batch_size // tile_count)
    if not device_config.is_gpu:
        block_count = len(encoder.get_blocks()) - encoder.trainable_blocks.start
        token_count = tile_count * train_step.base.architecture.grid_size**2
        storable_image_count = _MAX_CPU_ACTIVATION_TOKENS // (token_count * block_count)
        if train_step.tiles:
            encoder.checkpointing |= storable_image_count == 0
        elif train_step.recipe.caption and not device_config.low_memory:
            # A decoding step is memory-bound, so its time hardly depends on the number of captions.
            max_size = max(max_size, storable_image_count)
        return next(iter_micro_batch_sizes(per_device_batch_size, max_size))

    def measure_memory_fraction(size: int, checkpointing: bool) -> float:
        encoder.checkpointing = checkpointing
        batch = _load_probe_batch(loader, split, range(size), host_index, tile_statistics.max_image_index)
        # Two micro-batches, because from the second on the gradients are in memory together with the activations.
        memory_fraction = measure_peak_memory_fraction(
            device_config.device, lambda: train_step.backward([batch] * 2, 2 * size)
        )
        train_step.optimizer.zero_grad()
        encoder.clear_cache()
        return memory_fraction

    size, encoder.checkpointing = find_micro_batch_size(
        per_device_batch_size, max_size, device_config.low_memory, measure_memory_fraction, tile_count=tile_count
    )
    return size


def _load_probe_batch(
    loader: BatchLoader, split: DatasetSplit, positions: range, host_index: int, image_index: int | None = None
) -> ImageBatch:
    """Load one sample per position: the image at `image_index`, or else the training image at that position."""
    image_indices = split.train_indices.take(positions, mode="wrap").tolist()
    if image_index is not None:
        image_indices = [image_index] * len(positions)
    return loader.load_batch(
        SampleSpec(index, seed=(0, position), host_index=host_index)
        for index, position in zip(image_indices, positions)
    )
