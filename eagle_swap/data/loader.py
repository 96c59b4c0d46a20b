"""Loads batches of images and masks for a tower, in this process or in worker processes."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Callable, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..errors import ConfigError, DataError
from ..tower import PreprocessingConfig, TowerArchitecture
from ..utils import count_tensor_bytes, start_new_os_process_group
from .dataset import AnnotatedImageDataset, ImageDataset
from .images import InvalidImageError, format_image_errors
from .transforms import CropTransform


class SampleSpec(NamedTuple):
    """One sample to load.

    Attributes:
        image_index: The image's index in the dataset.
        mask_index: The index of the only mask to load, or None for all masks of the image.
        mirrored: Whether to flip the image and its masks horizontally.
        area: The fraction of the area that a random crop keeps. With 1, there is no random crop.
        seed: Determines every random choice that concerns this sample.
        host_index: The host whose processor prepares the sample, in a run with several hosts.
    """

    image_index: int
    mask_index: int | None = None
    mirrored: bool = False
    area: float = 1.0
    seed: tuple[int, ...] = (0,)
    host_index: int = 0


@dataclass(frozen=True, eq=False)
class ImageBatch:
    """The samples of one micro-batch that could be read.

    Attributes:
        samples: One entry per image.
        pixels: The tiles of all images. From a host's processor they are normalized, of shape
            `(total_tile_count, 3, height, width)`; otherwise uint8, of shape `(image_count, height, width, 3)`.
            If the images differ in shape, as at native resolution, it is `(total_tile_count, 0)`, and only `images`
            have the pixels.
        coverage: The fraction of each patch that each mask covers, tile after tile, padded with zeros to
            `(image_count, max_mask_count, max_tile_count * patch_count)`.
        labels: Shape `(image_count, max_mask_count)`. It is -1 for padding, and for a mask that covers no patch.
        errors: One message per image that could not be read.
        images: Each image's `ProcessedImage`, if the pixels come from a host's processor.
    """

    samples: list[SampleSpec]
    pixels: Tensor
    coverage: Tensor
    labels: Tensor
    errors: list[str]
    images: list[Any] = field(default_factory=list)

    @property
    def host_index(self) -> int:
        """The `host_index` that all samples have, or 0 if there are none."""
        return self.samples[0].host_index if self.samples else 0

    @property
    def tile_counts(self) -> list[int]:
        return [len(image.tile_boxes) for image in self.images] or [1] * len(self.samples)

    @property
    def is_ragged(self) -> bool:
        """Whether the images differ in shape, so that `pixels` is a placeholder."""
        return self.pixels.ndim == 2

    @property
    def pixel_byte_count(self) -> int:
        tensors = [image.pixel_values for image in self.images] or [self.pixels]
        return sum(map(count_tensor_bytes, tensors))

    def to(self, device: torch.device) -> ImageBatch:
        """Return the batch with `pixels`, `coverage` and `labels` on `device`."""
        return self._map_tensors(lambda tensor: tensor.to(device, non_blocking=True))

    def select(self, positions: list[int]) -> ImageBatch:
        """Return a batch of the images at `positions`, which must not be empty."""
        tiles = self.pixels.split(self.tile_counts)
        pixels = torch.cat([tiles[position] for position in positions])
        images = _attach_pixels([self.images[position] for position in positions] if self.images else [], pixels)
        patch_count = self.coverage.shape[2] // max(self.tile_counts) * max(len(tiles[index]) for index in positions)
        samples = [self.samples[position] for position in positions]
        return ImageBatch(
            samples, pixels, self.coverage[positions, :, :patch_count], self.labels[positions], [], images
        )

    def pin_memory(self) -> ImageBatch:
        """Return the batch in page-locked memory. `DataLoader` calls this."""
        return self._map_tensors(Tensor.pin_memory)

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker sends each tensor through a separate file descriptor. The small tensors of `images` are sent by
        # value, since the prefetched batches would otherwise exceed the limit on open files.
        images = self.images if self.is_ragged else [replace(image, pixel_values=None) for image in self.images]
        serialized_images = pickle.dumps(images)
        return _deserialize_batch, (
            serialized_images,
            self.samples,
            self.pixels,
            self.coverage,
            self.labels,
            self.errors,
        )

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> ImageBatch:
        return replace(
            self, pixels=function(self.pixels), coverage=function(self.coverage), labels=function(self.labels)
        )


class LoadedSample(NamedTuple):
    """One image before collation. `image` is a `ProcessedImage`, or uint8 pixels of shape `(height, width, 3)`."""

    spec: SampleSpec
    image: Any
    coverage: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True)
class BatchLoader(Dataset):
    """A torch dataset that is indexed by `SampleSpec`, with its collate function and its `DataLoader`.

    Attributes:
        dataset: The images. Batches have masks only if it is an `AnnotatedImageDataset`.
        architecture: Defines the grid of patches.
        preprocessing: Defines the size of a tile, and how `CropTransform` resizes an image.
        preprocess_image: A host's processor, from `ModelRunner.build_image_preprocessor`. If it is None, the pixels
            come from `CropTransform`.
    """

    dataset: ImageDataset
    architecture: TowerArchitecture
    preprocessing: PreprocessingConfig
    preprocess_image: Callable[[Image.Image], Any] | None = None

    def __getitem__(self, sample: SampleSpec) -> LoadedSample | str:
        """Return the loaded sample, or the error message if its image cannot be read."""
        try:
            image, masks, labels = self._read_sample(sample)
            prepared_image, transforms = self._prepare_image(image, sample)
            tile_coverages = [
                transform.compute_coverage(masks, self.architecture, self.preprocessing.image_size)
                for transform in transforms
            ]
        except InvalidImageError as error:
            return str(error)
        coverage = np.concatenate(tile_coverages, axis=1)
        return LoadedSample(sample, prepared_image, coverage, np.where(coverage.any(axis=1), labels, -1))

    def collate_samples(self, results: Sequence[LoadedSample | str]) -> ImageBatch:
        """Combine results of `__getitem__` into a batch."""
        errors = [result for result in results if isinstance(result, str)]
        samples = [result for result in results if not isinstance(result, str)]
        mask_count = max((len(sample.labels) for sample in samples), default=0)
        patch_count = max((sample.coverage.shape[1] for sample in samples), default=self.architecture.grid_size**2)
        coverage = np.zeros((len(samples), mask_count, patch_count), dtype=np.float32)
        labels = np.full((len(samples), mask_count), -1)
        for index, sample in enumerate(samples):
            coverage[index, : len(sample.labels), : sample.coverage.shape[1]] = sample.coverage
            labels[index, : len(sample.labels)] = sample.labels
        pixels, images = self._collate_images([sample.image for sample in samples])
        specs = [sample.spec for sample in samples]
        return ImageBatch(specs, pixels, torch.from_numpy(coverage), torch.from_numpy(labels), errors, images)

    def load_batch(self, samples: Iterable[SampleSpec]) -> ImageBatch:
        """Load one batch in this process. Images that cannot be read are left out, and listed in `errors`."""
        return self.collate_samples([self[sample] for sample in samples])

    def iter_batches(
        self, sample_groups: Iterable[list[SampleSpec]], num_workers: int, pin_memory: bool = False
    ) -> Iterator[ImageBatch]:
        """Return one batch per group, in order. `num_workers` and `pin_memory` are passed to `DataLoader`."""
        data_loader = DataLoader(
            self,
            batch_sampler=sample_groups,
            num_workers=num_workers,
            collate_fn=self.collate_samples,
            pin_memory=pin_memory,
            worker_init_fn=_detach_process_group,
        )
        return iter(data_loader)

    def iter_eval_batches(
        self, image_indices: Iterable[int], batch_size: int, num_workers: int = 0
    ) -> Iterator[ImageBatch]:
        """Yield the images at `image_indices` with all their masks, without augmentation.

        Raises:
            DataError: If an image cannot be read.
        """
        samples = [SampleSpec(int(image_index)) for image_index in image_indices]
        sample_groups = [samples[start : start + batch_size] for start in range(0, len(samples), batch_size)]
        for batch in self.iter_batches(sample_groups, num_workers):
            if batch.errors:
                raise DataError(format_image_errors(batch.errors))
            yield batch

    def _read_sample(self, sample: SampleSpec) -> tuple[Image.Image, Sequence[np.ndarray], np.ndarray]:
        """Return the image, its masks and their labels."""
        if not isinstance(self.dataset, AnnotatedImageDataset):
            return self.dataset.load_image(sample.image_index), [], np.empty(0, dtype=np.int64)
        if sample.mask_index is None:
            mask_indices = self.dataset.get_mask_indices(sample.image_index)
        else:
            mask_indices = np.array([sample.mask_index])
        image, masks = self.dataset.load_sample(sample.image_index, mask_indices.tolist())
        return image, masks, self.dataset.labels[mask_indices]

    def _prepare_image(self, image: Image.Image, sample: SampleSpec) -> tuple[Any, list[CropTransform]]:
        """Return `LoadedSample.image`, and the region of `image` that each of its tiles shows."""
        if self.preprocess_image is None:
            transform = CropTransform.from_resize_mode(image.size, self.preprocessing.resize_mode)
            transform = replace(transform, mirrored=sample.mirrored)
            if sample.area < 1:
                transform = transform.sample_crop(image.size, sample.area, np.random.default_rng(sample.seed))
            return transform.transform_image(image, self.preprocessing), [transform]
        if sample.area < 1:
            raise ConfigError(f"A host's processor makes no random crops, so `area` must be 1, but is {sample.area}.")
        processed_image = self.preprocess_image(ImageOps.mirror(image) if sample.mirrored else image)
        boxes = (processed_image.tile_boxes.double().numpy() / np.tile(image.size, 2)).tolist()
        if sample.mirrored:  # the boxes refer to the mirrored image, and the masks to the original one
            boxes = [(1 - right, top, 1 - left, bottom) for left, top, right, bottom in boxes]
        return processed_image, [
            CropTransform(left, top, right, bottom, sample.mirrored) for left, top, right, bottom in boxes
        ]

    def _collate_images(self, images: list[Any]) -> tuple[Tensor, list[Any]]:
        """Return `ImageBatch.pixels` and `ImageBatch.images`."""
        if self.preprocess_image is not None and images:
            if len({image.pixel_values.shape[1:] for image in images}) > 1:
                return torch.empty(sum(len(image.tile_boxes) for image in images), 0), images
            pixels = torch.cat([image.pixel_values for image in images])
            return pixels, _attach_pixels(images, pixels)
        image_size = self.preprocessing.image_size
        stacked_pixels = np.empty((len(images), image_size, image_size, 3), dtype=np.uint8)
        for index, image in enumerate(images):
            stacked_pixels[index] = image
        return torch.from_numpy(stacked_pixels), []


def _attach_pixels(images: list[Any], pixels: Tensor) -> list[Any]:
    """Return `images` with views of `pixels` as their `pixel_values`, so that the batch holds each tile once."""
    if not images or pixels.ndim == 2:  # see `ImageBatch.is_ragged`
        return images
    tiles = pixels.split([len(image.tile_boxes) for image in images])
    return [replace(image, pixel_values=pixel_values) for image, pixel_values in zip(images, tiles)]


def _deserialize_batch(
    serialized_images: bytes,
    samples: list[SampleSpec],
    pixels: Tensor,
    coverage: Tensor,
    labels: Tensor,
    errors: list[str],
) -> ImageBatch:
    """Invert `ImageBatch.__reduce__`."""
    return ImageBatch(
        samples, pixels, coverage, labels, errors, _attach_pixels(pickle.loads(serialized_images), pixels)
    )


def _detach_process_group(worker_id: int) -> None:
    """Keep Ctrl-C and torchrun's signals from a worker, since the current step still needs its images."""
    start_new_os_process_group()
