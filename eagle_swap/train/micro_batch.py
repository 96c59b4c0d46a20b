"""Keeps micro-batches within memory: a search by trial before training, and halving after a failed allocation."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from ..data import ImageBatch
from ..errors import ConfigError
from ..runtime import is_out_of_memory_error

_MAX_MEMORY_FRACTION = 0.85
_MIN_TILES_WITHOUT_CHECKPOINTING = 4


class MicroBatchMemoryError(ConfigError):
    """A step does not fit in memory at any micro-batch size."""

    def __init__(self) -> None:
        super().__init__(
            "Out of memory with a micro-batch of one image and activation checkpointing. Free some memory, raise "
            "--gpu-memory, or start several processes with --shard-host."
        )


class MicroBatchSplitter:
    """Splits loaded micro-batches, so that their size can be lowered without restarting the loader.

    Attributes:
        max_size: The limit on the images of a micro-batch, or None until `halve_size` sets one.
    """

    def __init__(self) -> None:
        self.max_size: int | None = None
        self._largest_size = 0

    def limit_size(self, size: int) -> int:
        """Return `size`, or `max_size` if that is lower."""
        return size if self.max_size is None else min(size, self.max_size)

    def split_batches(self, batches: Iterable[ImageBatch]) -> Iterator[ImageBatch]:
        """Yield the images of `batches` in order, at most `max_size` at a time."""
        self._largest_size = 0
        for batch in batches:
            positions = list(range(len(batch.samples)))
            size = self.limit_size(len(positions))
            self._largest_size = max(self._largest_size, size)
            if size == len(positions):
                yield batch
                continue
            for start in range(0, len(positions), size):
                part = batch.select(positions[start : start + size])
                yield replace(part, errors=batch.errors) if start == 0 else part

    def halve_size(self) -> bool:
        """Halve the largest size of the latest `split_batches`. Return False if that had at most one image."""
        size = self.limit_size(self._largest_size)  # a step may fail before it has split any batch
        if size <= 1:
            return False
        self.max_size = math.ceil(size / 2)
        return True


def guard_loader(batches: Iterable[ImageBatch]) -> Iterator[ImageBatch]:
    """Yield `batches`, but raise `ConfigError` if loading runs out of memory: a failed iterator cannot be resumed."""
    try:
        yield from batches
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory_error(error):
            raise
        raise ConfigError("Out of memory while loading images. Free some memory, and run the same command.") from error


def iter_micro_batch_sizes(per_device_batch_size: int, max_size: int) -> Iterator[int]:
    """Yield sizes from about `max_size` down to 1, about halving, and prefer divisors of `per_device_batch_size`."""
    limit = min(per_device_batch_size, max_size)
    while limit:
        size = next((size for size in range(limit, limit // 2, -1) if per_device_batch_size % size == 0), limit)
        yield size
        limit = size // 2


def find_micro_batch_size(
    per_device_batch_size: int,
    max_size: int,
    low_memory: bool,
    measure_memory_fraction: Callable[[int, bool], float],
    *,
    tile_count: int = 1,
) -> tuple[int, bool]:
    """Return the micro-batch size, and whether it needs activation checkpointing.

    Args:
        per_device_batch_size: The number of images that this process handles in one step.
        max_size: The size beyond which throughput does not increase.
        low_memory: Whether to always checkpoint activations.
        measure_memory_fraction: Runs a size, with or without checkpointing, and returns the peak fraction of GPU
            memory, or infinity if it ran out of memory.
        tile_count: The number of tiles of each image that `measure_memory_fraction` runs.

    Raises:
        ConfigError: If a single image runs out of memory.
    """
    sizes = list(iter_micro_batch_sizes(per_device_batch_size, max_size))
    min_size = min(per_device_batch_size, math.ceil(_MIN_TILES_WITHOUT_CHECKPOINTING / tile_count))
    candidates = [] if low_memory else [(size, False) for size in sizes if size >= min_size]
    candidates += [(size, True) for size in sizes]
    for size, checkpointing in candidates:
        memory_fraction = measure_memory_fraction(size, checkpointing)
        if memory_fraction <= _MAX_MEMORY_FRACTION:
            return size, checkpointing
    if math.isinf(memory_fraction):
        tiling_remedy = f" Its {tile_count} tiles become one with --no-tiles." if tile_count > 1 else ""
        raise ConfigError(
            "Not even one image fits in the GPU's memory, with activation checkpointing. "
            f"Free the GPU, raise --gpu-memory, or lower the recipe's `blocks`.{tiling_remedy}"
        )
    return 1, True
