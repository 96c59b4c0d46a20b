"""The interface of a loss."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import numpy as np
from torch import Tensor, nn

from ...adapters import EncodedImages, ModelRunner
from ...data import AnnotatedImageDataset, ImageBatch
from ..encoder import TrainableEncoder


@dataclass(frozen=True)
class LossRequirements:
    """What a loss needs. Training prepares only what some enabled loss requires.

    Attributes:
        labels: The class labels of the dataset. A loss that needs none is a regularizer.
        masks: `ImageBatch.coverage`, and the output of the tower's last block in `LossInputs.final_features`.
        text_encoder: `LossInputs.class_embeddings`, and the head that maps features into their space.
        host: `LossContext.runner`. The tower file then records the host that guided it.
        reference_features: `LossInputs.reference_features`.
    """

    labels: bool = False
    masks: bool = False
    text_encoder: bool = False
    host: bool = False
    reference_features: bool = False


class LossOptions(Protocol):
    """The recipe keys that the built-in losses read."""

    @property
    def masks(self) -> str: ...
    @property
    def supervise(self) -> str: ...
    @property
    def margin(self) -> float: ...
    @property
    def caption_bonus(self) -> float: ...
    @property
    def caption_penalty(self) -> float: ...
    @property
    def caption_unlikelihood(self) -> float: ...
    @property
    def caption_synonyms(self) -> bool: ...
    @property
    def caption_prompts(self) -> str: ...
    @property
    def caption_tokens(self) -> int: ...


@dataclass(frozen=True)
class LossContext:
    """The objects of a run. A loss holds them through this class, so that they do not become its submodules.

    Attributes:
        recipe: The run's `Recipe`.
        dataset: The training dataset.
        image_indices: The images of `dataset` that are trained on.
        encoder: The tower under training.
        runner: The frozen host. It is not None if the loss requires `host`.
    """

    recipe: LossOptions
    dataset: AnnotatedImageDataset
    image_indices: np.ndarray
    encoder: TrainableEncoder
    runner: ModelRunner | None


@dataclass(frozen=True)
class LossInputs:
    """One micro-batch. Features have one entry per image, of shape `(tile_count, token_count, hidden_size)`.

    Attributes:
        batch: The samples, with their masks and labels.
        features: The output of the last block that the host runs.
        final_features: The output of the tower's last block, if a loss requires `masks` or `text_encoder`.
        reference_features: `features` under the original weights, if a loss requires them.
        class_embeddings: The text encoder's output for the dataset's classes, if a loss requires it.
        shared_results: Intermediate results that several losses use, under keys of their choice.
    """

    batch: ImageBatch
    features: EncodedImages
    final_features: EncodedImages
    reference_features: EncodedImages | None = None
    class_embeddings: Tensor | None = None
    shared_results: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class LossOutput:
    """Sums over the images of a micro-batch, so that neither its size nor the world size changes a step.

    Attributes:
        loss: A scalar, before the recipe's weight.
        metrics: Further scalars, which are logged as means over the batch.
    """

    loss: Tensor
    metrics: dict[str, Tensor] = field(default_factory=dict)


class Loss(nn.Module, ABC):
    """A loss that a recipe enables by the key given to `register_loss`.

    A subclass sets `requirements` and implements `forward`, which runs under autocast. Training moves the module to
    the device, but does not optimize or save its parameters.
    """

    requirements: ClassVar[LossRequirements] = LossRequirements()

    def __init__(self, context: LossContext) -> None:
        super().__init__()
        self.context = context

    def prepare(self, inputs: LossInputs) -> None:
        """Add work that several losses share to `inputs.shared_results`. Training calls it before any `forward`."""

    @abstractmethod
    def forward(self, inputs: LossInputs) -> LossOutput:
        """Return the loss, summed over the images of `inputs`."""


def create_zero_loss(features: EncodedImages) -> Tensor:
    """Return a zero that depends on `features`, so that `backward` works for a micro-batch with nothing to score."""
    return features.hidden_states[0].float().sum() * 0
