"""The training step of one tower that several hosts guide. Its gradient is a weighted mean over the hosts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from ..adapters import ModelRunner
from ..base_model import BaseModelComponents
from ..data import AnnotatedImageDataset, BatchLoader, LoadedSample, SampleSpec
from ..runtime import DeviceConfig, DistributedContext, OffloadPool
from .config import Recipe
from .losses import Loss, LossInputs, LossOutput
from .train_step import TrainStep

# A wide, a tall and a large image, on which any two resize modes, filters or tilings differ.
_PROBE_IMAGE_SHAPES = ((61, 97, 3), (97, 61, 3), (900, 1300, 3))
_CALIBRATION_IMAGE_COUNT = 8
# A host whose answers hardly depend on the tower would otherwise contribute amplified noise.
_MAX_HOST_WEIGHT = 100.0


class TrainingHost(NamedTuple):
    """One of several hosts.

    Attributes:
        label: A name that is unique within the run, for metrics and results.
        base: The shared tower, with this host's numerics, preprocessing and stored dtypes.
        runner: The host.
    """

    label: str
    base: BaseModelComponents
    runner: ModelRunner


class HostGroup(NamedTuple):
    """Hosts that share a tower. `pool` holds the parameters of each under its index in `hosts`."""

    hosts: Sequence[TrainingHost]
    pool: OffloadPool


class MultiHostTrainStep(TrainStep):
    """A `TrainStep` whose `base`, `runner`, `losses` and `tiles` are those of the active host.

    Every host sees every image of a step, through its own processor. The weights do not depend on which hosts are
    offloaded. The arguments are those of `TrainStep`, except for the following.

    Args:
        host_group: The hosts.
        host_tiles: For each host, whether its processor splits images into tiles.

    Attributes:
        cache_namespaces: For each host, the index of the first one for which the tower computes the same features.
        host_weights: For each host, the factor on the gradient of the losses that prompt it. See `balance_hosts`.
    """

    def __init__(
        self,
        host_group: HostGroup,
        recipe: Recipe,
        trainable_blocks: range,
        dataset: AnnotatedImageDataset,
        image_indices: np.ndarray,
        device_config: DeviceConfig,
        distributed_context: DistributedContext,
        *,
        host_tiles: Sequence[bool],
    ) -> None:
        self.hosts, self.pool = host_group
        self.host_count = len(self.hosts)
        self.host_tiles = host_tiles
        self.cache_namespaces = _assign_cache_namespaces(self.hosts, host_tiles)
        self.pool.activate(0)
        super().__init__(
            self.hosts[0].base,
            self.hosts[0].runner,
            recipe,
            trainable_blocks,
            dataset,
            image_indices,
            device_config,
            distributed_context,
            use_host_processor=True,
            tiles=host_tiles[0],
        )
        self.host_weights = [1.0] * self.host_count
        self._is_calibrating = False
        self._host_losses = [self.losses]
        for index in range(1, self.host_count):
            self.pool.activate(index)
            self._select_host(index)
            self._host_losses.append(self.build_losses())
        self.activate_host(0)

    def activate_host(self, host_index: int) -> None:
        self.pool.activate(host_index)
        self._select_host(host_index)
        self.losses = {}
        for name, loss in self._host_losses[host_index].items():
            if loss.requirements.host:
                metric_name = f"{self.hosts[host_index].label}/{name}"
                self.losses[name] = _HostLoss(loss, self.host_weights[host_index], metric_name, self.host_count)
            elif not self._is_calibrating:
                self.losses[name] = loss

    def balance_hosts(self) -> None:
        """Set `host_weights` so that each host's gradient has the mean norm. Every process must call this.

        In a plain mean, the host with the largest gradient can raise the loss of the others. The norms are those of the
        first training images. Call this while the tower has its original weights, so that a resumed run gets the same.
        """
        loader = self.build_loader(self.dataset, training=True)
        image_indices = self.image_indices[:_CALIBRATION_IMAGE_COUNT].tolist()
        norms = np.zeros(self.host_count)
        self._is_calibrating = True
        for host_index in range(self.host_count):
            batches = (
                loader.load_batch([SampleSpec(image_index, seed=(0, position), host_index=host_index)])
                for position, image_index in enumerate(image_indices)
            )
            self.backward(batches, len(image_indices))
            gradients = [target.grad for target in self.optimizer.gradient_targets if target.grad is not None]
            norms[host_index] = math.hypot(*(gradient.norm().item() for gradient in gradients))
            self.optimizer.zero_grad()
        self._is_calibrating = False
        if np.isfinite(norms).all() and norms.any():
            weights = norms.mean() / norms.clip(min=norms.mean() / _MAX_HOST_WEIGHT)
            # Two digits, so that the rounding errors of another device seldom change them.
            self.host_weights = [float(f"{weight:.2g}") for weight in weights]
        self.host_weights = self.distributed_context.all_gather_json(self.host_weights)[0]
        self.activate_host(0)

    def build_loader(
        self, dataset: AnnotatedImageDataset, *, training: bool, split_tiles: bool | None = None
    ) -> BatchLoader:
        """Return the active host's loader, or for `training` one that serves the `host_index` of each sample."""
        if not training:
            return super().build_loader(dataset, training=False, split_tiles=split_tiles)
        active_index = self._host_index
        loaders = []
        for index in range(self.host_count):
            self._select_host(index)
            loaders.append(super().build_loader(dataset, training=True, split_tiles=split_tiles))
        self._select_host(active_index)
        first = loaders[0]
        return _MultiHostLoader(
            dataset, first.architecture, first.preprocessing, first.preprocess_image, tuple(loaders)
        )

    def _select_host(self, index: int) -> None:
        self._host_index = index
        _, self.base, self.runner = self.hosts[index]
        self.tiles = self.host_tiles[index]
        self.encoder.set_host(self.base, self.runner, self.cache_namespaces[index])


@dataclass(frozen=True)
class _MultiHostLoader(BatchLoader):
    """Loads each sample with the loader of its host. The samples of one batch must have the same host."""

    loaders: tuple[BatchLoader, ...] = ()

    def __getitem__(self, sample: SampleSpec) -> LoadedSample | str:
        return self.loaders[sample.host_index][sample]


class _HostLoss(Loss):
    """Multiplies the gradient of `loss` by `weight`, and also reports its unweighted value as `metric_name`."""

    def __init__(self, loss: Loss, weight: float, metric_name: str, host_count: int) -> None:
        super().__init__(loss.context)
        self.loss = loss
        self.weight = weight
        self.metric_name = metric_name
        self.host_count = host_count

    def prepare(self, inputs: LossInputs) -> None:
        self.loss.prepare(inputs)

    def forward(self, inputs: LossInputs) -> LossOutput:
        output = self.loss(inputs)
        value = output.loss.detach()
        metrics = {**output.metrics, self.metric_name: self.host_count * value}  # the step divides by `host_count`
        return LossOutput(value + self.weight * (output.loss - value), metrics)


def _assign_cache_namespaces(hosts: Sequence[TrainingHost], host_tiles: Sequence[bool]) -> list[int]:
    rng = np.random.default_rng(0)
    images = [Image.fromarray(rng.integers(0, 256, shape, np.uint8)) for shape in _PROBE_IMAGE_SHAPES]
    pixels = [
        torch.cat([host.runner.preprocess_image(image, split_tiles=tiles).pixel_values.flatten() for image in images])
        for host, tiles in zip(hosts, host_tiles)
    ]
    configs = [(host.base.numerics, host.base.preprocessing) for host in hosts]
    return [
        next(
            other
            for other in range(index + 1)
            if configs[other] == configs[index] and pixels[other].equal(pixels[index])
        )
        for index in range(len(hosts))
    ]
