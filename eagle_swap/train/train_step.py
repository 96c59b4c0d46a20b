"""One training step: forward and backward passes over any number of micro-batches, then the optimizer's update."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import tee
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..adapters import ModelRunner
from ..base_model import BaseModelComponents
from ..data import AnnotatedImageDataset, BatchLoader, ImageBatch
from ..errors import ConfigError
from ..runtime import DeviceConfig, DistributedContext, GradientReducer, is_out_of_memory_error
from ..utils import logger
from .config import Recipe
from .encoder_factory import build_encoder
from .losses import (
    Loss,
    LossContext,
    LossInputs,
    get_loss_class,
    get_loss_requirements,
    list_loss_names,
)
from .micro_batch import MicroBatchMemoryError, MicroBatchSplitter, guard_loader
from .optim.galore import GaLoreAdamW, OptimizerStepResult
from .optim.projected_linear import ProjectedGradientLinear

TEXT_PREFIX = "text."
# The name in a checkpoint of each entry of the optimizer's state.
_CHECKPOINT_PREFIXES = {"exp_avg": "mean", "exp_avg_sq": "square", "projection": "basis", "step": "steps"}
_NO_REMEDY = "no remedy"


class BackwardOutput(NamedTuple):
    """This process's contribution to a step.

    Attributes:
        losses: Sums over the local images divided by the global batch size, before the recipe's weights.
        errors: One message per image that could not be read.
        metrics: The losses' further metrics, reduced like `losses`.
    """

    losses: dict[str, float]
    errors: list[str]
    metrics: dict[str, float]


class StepOutput(NamedTuple):
    """The fields of `BackwardOutput`, and the outcome of the optimizer's step in `update`."""

    losses: dict[str, float]
    update: OptimizerStepResult
    errors: list[str]
    metrics: dict[str, float]


class _StepTotals(NamedTuple):
    """The fields of `BackwardOutput`, as tensors."""

    losses: dict[str, Tensor]
    errors: list[str]
    metrics: dict[str, Tensor]

    def copy_to_cpu(self, *, non_blocking: bool) -> _StepTotals:
        losses, metrics = (
            {name: value.to("cpu", non_blocking=non_blocking) for name, value in values.items()}
            for values in (self.losses, self.metrics)
        )
        return _StepTotals(losses, self.errors, metrics)

    def to_output(self) -> BackwardOutput:
        return BackwardOutput(_to_floats(self.losses), self.errors, _to_floats(self.metrics))


class TrainStep:
    """Owns the encoder, the recipe's losses and the optimizer.

    Args:
        base: The original tower, and its text encoder.
        runner: The host, if it can be prompted.
        recipe: The losses and the optimizer's hyperparameters.
        trainable_blocks: The indices of the blocks to train.
        dataset: The training dataset.
        image_indices: The images of `dataset` that are trained on.
        device_config: The device and the compute dtype.
        distributed_context: The processes that share each batch.
        use_host_processor: Whether `build_loader` takes pixels from the host's processor, if there is a `runner`.
        tiles: The run's view: whether that processor splits the training and validation images into tiles.

    Attributes:
        trainable_weights: The fp32 weights, by canonical name. Those of the text encoder start with `TEXT_PREFIX`.
        views_repeat: Whether training inputs recur, so that caching their frozen features saves time.
        host_count: The number of hosts, each of which has its own micro-batches of the step's images.
        splitter: Splits the micro-batches of `step` once they have run out of memory.

    Raises:
        ConfigError: If a loss requires a host or a text encoder that is missing.
    """

    host_count = 1

    def __init__(
        self,
        base: BaseModelComponents,
        runner: ModelRunner | None,
        recipe: Recipe,
        trainable_blocks: range,
        dataset: AnnotatedImageDataset,
        image_indices: np.ndarray,
        device_config: DeviceConfig,
        distributed_context: DistributedContext,
        *,
        use_host_processor: bool = False,
        tiles: bool = False,
    ) -> None:
        self.base = base
        self.runner = runner
        self.recipe = recipe
        self.dataset = dataset
        self.image_indices = image_indices
        self.device_config = device_config
        self.distributed_context = distributed_context
        self.use_host_processor = use_host_processor
        self.tiles = tiles
        self.views_repeat = True

        self.requirements = get_loss_requirements(recipe.loss_weights)
        self.loss_weights = {
            name: recipe.loss_weights[name] for name in list_loss_names() if name in recipe.loss_weights
        }
        self._check_requirements()
        self.encoder = build_encoder(base, runner, trainable_blocks, device_config, self.requirements)
        self.losses = self.build_losses()

        self.text_encoder = None if base.text_encoder is None else base.text_encoder.to(device_config.device)
        self._prompt_ids: dict[tuple[str, ...], Tensor] = {}
        self._class_embeddings: dict[tuple[str, ...], Tensor] = {}
        members: dict[str, ProjectedGradientLinear | nn.Parameter] = dict(self.encoder.layers)
        if self.text_encoder is not None and recipe.tune_text:
            for name in self.text_encoder.get_trainable_parameters():
                members[TEXT_PREFIX + name] = _make_trainable(self.text_encoder.model, name, device_config.dtype)
        self.trainable_weights = {name: _get_weight(member) for name, member in members.items()}
        self.optimizer = _build_optimizer(list(members.values()), recipe, distributed_context)
        self.optimizer.allocate_state()
        self.splitter = MicroBatchSplitter()
        self._reducer = GradientReducer(distributed_context)

    def build_losses(self) -> dict[str, Loss]:
        """Return the recipe's losses for the current `runner`, by name."""
        context = LossContext(self.recipe, self.dataset, self.image_indices, self.encoder, self.runner)
        return {name: get_loss_class(name)(context).to(self.device_config.device) for name in self.loss_weights}

    def activate_host(self, host_index: int) -> None:
        """Point `base`, `runner` and `losses` at a host, before each of its micro-batches. Here there is only one."""

    def build_loader(
        self, dataset: AnnotatedImageDataset, *, training: bool, split_tiles: bool | None = None
    ) -> BatchLoader:
        """Return the loader of this run's inputs.

        Args:
            dataset: The training or the validation dataset.
            training: Whether the recipe's random crops apply. A processor cannot make those.
            split_tiles: Whether the host's processor may split an image into tiles. Defaults to `tiles`.

        Raises:
            ConfigError: If `split_tiles` is set, but the pixels do not come from a host's processor.
        """
        split_tiles = self.tiles if split_tiles is None else split_tiles
        has_random_crops = training and self.recipe.least_area < 1
        preprocess_image = None
        if self.runner is not None and self.use_host_processor and not has_random_crops:
            preprocess_image = self.runner.build_image_preprocessor(split_tiles=split_tiles)
        elif split_tiles:
            raise ConfigError("`split_tiles` needs the processor of a host that can be prompted, and `least_area: 1`.")
        return BatchLoader(dataset, self.base.architecture, self.base.preprocessing, preprocess_image)

    def embed_classes(self, class_names: Sequence[str]) -> Tensor:
        """Return the text encoder's output for `class_names`. That of a frozen text encoder is cached."""
        assert self.text_encoder is not None
        key = tuple(class_names)
        if key in self._class_embeddings:
            return self._class_embeddings[key]
        if key not in self._prompt_ids:
            self._prompt_ids[key] = self.text_encoder.tokenize_prompts(class_names)
        with self.device_config.autocast():
            embeddings = self.text_encoder(self._prompt_ids[key])
        if not self.recipe.tune_text:
            self._class_embeddings[key] = embeddings
        return embeddings

    def step(
        self, batches: Iterable[ImageBatch], batch_size: int, learning_rate: float, compiled_batch_size: int = 0
    ) -> StepOutput:
        """Accumulate the gradient over all processes, update the weights at `learning_rate`, and reset the gradients.

        If a process runs out of memory, it halves its micro-batches for good, and all processes repeat the step on the
        same images. The other arguments are those of `backward`.

        Raises:
            MicroBatchMemoryError: On every process, if one image exceeds the memory. No weight has changed.
        """
        remaining_batches = guard_loader(batches)
        while True:
            attempt_batches, remaining_batches = tee(remaining_batches)
            totals = self._try_reduced_backward(attempt_batches, batch_size, compiled_batch_size)
            remedies = self.distributed_context.all_gather_json(self._reduce_memory_use() if totals is None else None)
            if totals is not None and not any(remedies):
                break
            self.optimizer.zero_grad()
            if _NO_REMEDY in remedies:
                raise MicroBatchMemoryError()
            for remedy in dict.fromkeys(filter(None, remedies)):
                logger.warning(f"Out of memory. Repeating the step with {remedy}.")
        # The optimizer waits for the GPU, which completes these copies too.
        totals = totals.copy_to_cpu(non_blocking=self.device_config.is_gpu)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        output = totals.to_output()
        return StepOutput(output.losses, self.optimizer.last_step_result, output.errors, output.metrics)

    def backward(self, batches: Iterable[ImageBatch], batch_size: int, compiled_batch_size: int = 0) -> BackwardOutput:
        """Accumulate this process's gradient of the weighted losses, without reducing it.

        Args:
            batches: This process's micro-batches.
            batch_size: The number of images in the step, over all processes.
            compiled_batch_size: Untiled micro-batches of this size use the encoder's compiled block, if it has one.
        """
        return self._accumulate_gradients(batches, batch_size, compiled_batch_size).to_output()

    def copy_weights(self) -> dict[str, Tensor]:
        """Return copies of `trainable_weights` in CPU memory."""
        return {name: weight.detach().to("cpu", copy=True) for name, weight in self.trainable_weights.items()}

    def get_checkpoint_tensors(self) -> dict[str, Tensor]:
        """Return the weights and the optimizer's state, not copied, as `{weight,mean,square,basis,steps}.<name>`."""
        tensors = {}
        for name, weight in self.trainable_weights.items():
            tensors[f"weight.{name}"] = weight.detach()
            for key, prefix in _CHECKPOINT_PREFIXES.items():
                tensors[f"{prefix}.{name}"] = self.optimizer.state[weight][key]
        return tensors

    @torch.no_grad()
    def load_checkpoint_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        """Restore the state that `get_checkpoint_tensors` returned. Hyperparameters remain those of the recipe."""
        for name, tensor in self.get_checkpoint_tensors().items():
            tensor.copy_(tensors[name])
        self.optimizer.synchronize_layers()

    def _try_reduced_backward(
        self, batches: Iterable[ImageBatch], batch_size: int, compiled_batch_size: int
    ) -> _StepTotals | None:
        """Leave the step's gradient in every process. Return None if this one ran out of memory."""
        reducer, optimizer = self._reducer, self.optimizer
        reducer.begin_step(optimizer.gradient_targets, is_recurring=not optimizer.needs_projection_update)
        totals = None
        try:
            totals = self._accumulate_gradients(
                self.splitter.split_batches(batches),
                batch_size,
                self.splitter.limit_size(compiled_batch_size),
                gradient_scale=self.distributed_context.world_size,  # DDP averages, and the losses are sums
                before_last_batch=reducer.start_reduction,
            )
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory_error(error):
                raise
        # The traceback has released the activations only here. The other processes wait for this one's gradients.
        reducer.finish_reduction()
        return totals

    def _reduce_memory_use(self) -> str:
        """Halve the micro-batches or, at one image, checkpoint activations. Return a description, or `_NO_REMEDY`."""
        if self.splitter.halve_size():
            return f"a micro-batch size of {self.splitter.max_size}"
        if self.encoder.checkpointing:
            return _NO_REMEDY
        self.encoder.checkpointing = True
        return "activation checkpointing"

    def _accumulate_gradients(
        self,
        batches: Iterable[ImageBatch],
        batch_size: int,
        compiled_batch_size: int,
        *,
        gradient_scale: int = 1,
        before_last_batch: Callable[[], None] | None = None,
    ) -> _StepTotals:
        # The text encoder runs once per step: the micro-batches accumulate their gradients in a detached copy.
        text_output = self.embed_classes(self.dataset.classes) if self.requirements.text_encoder else None
        class_embeddings = None if text_output is None else text_output.detach().requires_grad_(self.recipe.tune_text)
        # Full-size gradients take another code path, which is too rare to be worth compiling.
        can_use_compiled = self.encoder.is_compiled and not self.optimizer.needs_projection_update
        sample_count = batch_size * self.host_count
        totals = _StepTotals({}, [], {})
        batch_iterator = iter(batches)
        next_batch = next(batch_iterator, None)
        try:
            while (batch := next_batch) is not None:
                next_batch = next(batch_iterator, None)
                if next_batch is None and before_last_batch is not None:
                    before_last_batch()
                totals.errors.extend(batch.errors)
                if batch.samples:
                    use_compiled = can_use_compiled and len(batch.samples) == len(batch.pixels) == compiled_batch_size
                    self._run_micro_batch(batch, class_embeddings, totals, sample_count, gradient_scale, use_compiled)
        except (RuntimeError, MemoryError):
            self.distributed_context.block_sharder.reset()
            raise
        if text_output is not None and class_embeddings is not None and class_embeddings.grad is not None:
            text_output.backward(class_embeddings.grad)
        return totals

    def _run_micro_batch(
        self,
        batch: ImageBatch,
        class_embeddings: Tensor | None,
        totals: _StepTotals,
        sample_count: int,
        gradient_scale: int,
        use_compiled: bool,
    ) -> None:
        """Run the forward and backward pass of `batch`, and add its losses and metrics to `totals`."""
        self.activate_host(batch.host_index)
        batch = batch.to(self.device_config.device)
        all_blocks = self.requirements.masks or self.requirements.text_encoder
        with self.device_config.autocast():
            encoded = self.encoder(batch, self.dataset.name, all_blocks, self.views_repeat, use_compiled=use_compiled)
            inputs = LossInputs(
                batch, encoded.features, encoded.final_features, encoded.reference_features, class_embeddings
            )
            for loss in self.losses.values():
                loss.prepare(inputs)
            outputs = {name: loss(inputs) for name, loss in self.losses.items()}
        losses = {name: output.loss / sample_count for name, output in outputs.items()}
        weighted_losses = [gradient_scale * self.loss_weights[name] * loss for name, loss in losses.items()]
        torch.stack(weighted_losses).sum().backward()
        _accumulate(totals.losses, losses)
        for output in outputs.values():
            _accumulate(totals.metrics, {name: value / sample_count for name, value in output.metrics.items()})

    def _check_requirements(self) -> None:
        for name in self.loss_weights:
            requirements = get_loss_class(name).requirements
            if requirements.host and self.runner is None:
                raise ConfigError(f"The loss `{name}` needs a host that can be prompted, but {self.base.name} is not.")
            if requirements.text_encoder and self.base.text_encoder is None:
                raise ConfigError(
                    f"The loss `{name}` needs a text encoder, but {self.base.name} has none. "
                    "Name its parent CLIP with --lender."
                )


def _build_optimizer(
    members: list[ProjectedGradientLinear | nn.Parameter], recipe: Recipe, distributed_context: DistributedContext
) -> GaLoreAdamW:
    """Return the recipe's optimizer. Weight decay applies only to matrices."""
    groups = [
        {"params": [member for member in members if _get_weight(member).ndim == 2], "weight_decay": recipe.decay},
        {"params": [member for member in members if _get_weight(member).ndim != 2], "weight_decay": 0.0},
    ]
    return GaLoreAdamW(
        groups,
        lr=recipe.rate,
        rank=recipe.rank,
        scale=recipe.scale,
        projection_interval=recipe.refresh,
        projection_method=recipe.basis,
        betas=(recipe.beta1, recipe.beta2),
        eps=recipe.eps,
        max_grad_norm=recipe.clip,
        distributed_context=distributed_context,
    )


def _make_trainable(model: nn.Module, name: str, compute_dtype: torch.dtype) -> ProjectedGradientLinear | nn.Parameter:
    """Replace the `nn.Linear` that holds the parameter `name`, or unfreeze a parameter that is used directly."""
    module_name = name.rpartition(".")[0]
    module = model.get_submodule(module_name)
    if type(module) is not nn.Linear:
        parameter = model.get_parameter(name)
        parameter.requires_grad_()
        return parameter
    layer = ProjectedGradientLinear(module.weight, module.bias, compute_dtype)
    model.set_submodule(module_name, layer)
    return layer


def _get_weight(member: ProjectedGradientLinear | nn.Parameter) -> nn.Parameter:
    return member.weight if isinstance(member, ProjectedGradientLinear) else member


def _accumulate(totals: dict[str, Tensor], values: Mapping[str, Tensor]) -> None:
    for name, value in values.items():
        totals[name] = totals.get(name, 0) + value.detach()


def _to_floats(values: Mapping[str, Tensor]) -> dict[str, float]:
    return {name: value.item() for name, value in values.items()}
