"""Runs the tower under training as its host will store and run it, which can differ from how it is trained."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..adapters import EncodedImages
from ..base_model import CLASS_PROMPT_TEMPLATE
from ..data import AnnotatedImageDataset, ImageBatch
from ..evaluate import (
    BASELINE_KEY,
    BatchMetricFn,
    ImageSubset,
    TowerOutput,
    TowerSource,
    get_base_reference_dtype,
    round_to_host_dtype,
    select_precision,
)
from ..utils import create_progress_bar
from .encoder import TrainableEncoder
from .train_step import TrainStep
from .validation_images import ValidationImages

_TOKEN_COSINE_MIN_TILE_COUNT = 8


class TrainingTowerSource(TowerSource):
    """The tower under training on the validation images. Its current weights are the only tower, `BASELINE_KEY`.

    Args:
        train_step: Holds the tower under training, and defines the view.
        dataset: The validation dataset.
        image_indices: The validation images.
        as_stored: Whether to round the weights to a host's dtypes, and to avoid a coarser dtype than the host's.

    Attributes:
        batches: The validation images.
        needs_frozen_copy: Whether validation needs a second copy of the tower, since the training encoder holds its
            frozen matrices in a coarser dtype than the host's. That copy has no feature cache.
    """

    def __init__(
        self, train_step: TrainStep, dataset: AnnotatedImageDataset, image_indices: np.ndarray, *, as_stored: bool
    ) -> None:
        self.train_step = train_step
        self.base = train_step.base
        self.device_config = train_step.device_config
        self.dataset = dataset
        self.as_stored = as_stored
        batch_size = self.device_config.get_inference_batch_size(self.base.architecture.grid_size**2)
        self.batches = ValidationImages(
            train_step.build_loader(dataset, training=False),
            image_indices,
            1 if train_step.tiles else batch_size,
            num_workers=self.device_config.num_workers,
        )
        self._reference_features: list[EncodedImages] = []
        self._reference_config = self.device_config
        if self.base.host is not None and as_stored and self.device_config.precision != "fp32":
            self._reference_config = select_precision(self.device_config, get_base_reference_dtype(self.base))
        self.needs_frozen_copy = self._reference_config.dtype != self.device_config.dtype

    def embed_texts(self, texts: Sequence[str], templates: Sequence[str]) -> dict[str, Tensor]:
        assert list(templates) == [CLASS_PROMPT_TEMPLATE], "training embeds classes with one template"
        return {BASELINE_KEY: self.train_step.embed_classes(texts)}

    def map_batches(self, image_subset: ImageSubset, process_batch: BatchMetricFn) -> dict[str, list[Any]]:
        assert image_subset.dataset is self.dataset, "only the validation images are loaded"
        context = self.train_step.distributed_context
        rows = []
        with self._open_encoder() as encoder, encoder.device_config.autocast():
            for batch in self.batches.iter_batches(context.select_shard(image_subset.image_indices.tolist())):
                batch = batch.to(self.device_config.device)
                hidden_states = torch.cat(encoder(batch, self.dataset.name).final_features.hidden_states)
                rows += process_batch(BASELINE_KEY, TowerOutput(encoder.network, hidden_states, batch))
        return {BASELINE_KEY: [row for shard in context.all_gather_object(rows) for row in shard]}

    def iter_host_features(self, image_indices: Sequence[int]) -> Iterator[tuple[ImageBatch, EncodedImages]]:
        """Yield batches of the validation images in `image_indices`, with the output of the host's last block."""
        with (
            self._open_encoder() as encoder,
            create_progress_bar("validation", len(image_indices), "image") as progress_bar,
        ):
            for batch in self.batches.iter_batches(image_indices):
                yield batch, self._encode_batch(encoder, batch)
                progress_bar.update(len(batch.samples))

    def iter_tower_features(
        self, image_indices: Iterable[int], weights_by_key: Mapping[str, Mapping[str, Tensor]]
    ) -> Iterator[tuple[ImageBatch, dict[str, EncodedImages]]]:
        """Yield batches with the features of several towers, which share the frozen blocks unless `needs_frozen_copy`.

        Args:
            image_indices: A subset of the validation images.
            weights_by_key: For each tower, tensors under at least the names of the encoder's trainable layers.
        """
        encoder = self.train_step.encoder
        if self.needs_frozen_copy:
            copies = {key: self._build_frozen_copy(weights) for key, weights in weights_by_key.items()}
            for batch in self.batches.iter_batches(image_indices):
                yield batch, {key: self._encode_batch(frozen_copy, batch) for key, frozen_copy in copies.items()}
            return
        stored_weights = {key: self._round_weights(weights, encoder.layers) for key, weights in weights_by_key.items()}
        for batch in self.batches.iter_batches(image_indices):
            with self.device_config.autocast():
                frozen_states = encoder.run_frozen_blocks(batch.to(self.device_config.device), self.dataset.name)
            features = {}
            for key, weights in stored_weights.items():
                with encoder.use_weights(weights):
                    features[key] = self._encode_batch(encoder, batch, frozen_states)
            yield batch, features

    def measure_frozen_copy_seconds(self) -> float | None:
        """Return the time per tile of the encoder that validation builds if `needs_frozen_copy`, and otherwise None."""
        if not self.needs_frozen_copy:
            return None
        batch = next(iter(self.batches))
        with self._open_encoder() as encoder:
            start_time = time.perf_counter()
            self._encode_batch(encoder, batch)
            self.device_config.synchronize()
            return (time.perf_counter() - start_time) / len(batch.pixels)

    def compute_token_cosine(self) -> float:
        """Return the mean cosine similarity between the current and the original tokens of the first images."""
        encoder = self.train_step.encoder
        original_weights = {name: self.base.weights[name] for name in encoder.layers}
        distances: list[Tensor] = []
        tile_count = 0
        for batch in self.batches:
            with self.device_config.autocast():
                frozen_states = encoder.run_frozen_blocks(batch.to(self.device_config.device), self.dataset.name)
            features = self._encode_batch(encoder, batch, frozen_states)
            if len(self._reference_features) == len(distances):
                with encoder.use_weights(original_weights):
                    self._reference_features.append(self._encode_batch(encoder, batch, frozen_states))
            distances.append(encoder.compute_cosine_distance(features, self._reference_features[len(distances)]))
            tile_count += len(batch.pixels)
            if tile_count >= _TOKEN_COSINE_MIN_TILE_COUNT:
                break
        return 1 - torch.cat(distances).mean().item()

    @torch.no_grad()
    def _encode_batch(
        self, encoder: TrainableEncoder, batch: ImageBatch, frozen_states: Tensor | None = None
    ) -> EncodedImages:
        batch = batch.to(self.device_config.device)
        with encoder.device_config.autocast():
            return encoder(batch, self.dataset.name, all_blocks=False, frozen_states=frozen_states).features

    def _round_weights(self, weights: Mapping[str, Tensor], names: Iterable[str]) -> dict[str, Tensor]:
        """Return the entries of `weights` under `names`, with the values that the host would store."""
        host = self.base.host
        if host is None or not self.as_stored:
            return {name: weights[name] for name in names}
        return {name: round_to_host_dtype(name, weights[name], host) for name in names}

    def _build_frozen_copy(self, trainable_weights: Mapping[str, Tensor]) -> TrainableEncoder:
        encoder = self.train_step.encoder
        weights = {**self.base.weights, **{name: trainable_weights[name] for name in encoder.layers}}
        return encoder.build_frozen_copy(self._round_weights(weights, weights), self._reference_config)

    @contextmanager
    def _open_encoder(self) -> Iterator[TrainableEncoder]:
        """Yield an encoder for the current weights. The weights under training are unchanged afterward."""
        encoder = self.train_step.encoder
        weights = {name: layer.weight.detach() for name, layer in encoder.layers.items()}
        if self.needs_frozen_copy:
            yield self._build_frozen_copy(weights)
        elif self.base.host is None or not self.as_stored:
            yield encoder
        else:
            with encoder.use_weights(self._round_weights(weights, weights)):
                yield encoder
