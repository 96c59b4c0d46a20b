"""The training loop of LLaVA's second stage, in one process, under DDP or under FSDP2."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader

from ..errors import ConfigError
from ..runtime import DeviceConfig, DistributedContext, GradientReducer
from ..utils import create_progress_bar, logger
from .chat_template import IGNORE_INDEX
from .checkpointing import find_latest_checkpoint, open_checkpoint, save_checkpoint
from .config import LORA_PROJECTOR_LEARNING_RATE, MAX_GRAD_NORM, RetrainConfig, TrainingHistory
from .model_preparation import get_trainable_parameters
from .packing import PackedMicroBatchDataset
from .sharding import gather_tensor, shard_like, shard_model, should_shard
from .stored_parameters import STEP_KEY, WEIGHT_KEY

_MAX_LOADER_WORKERS = 4


class LlavaTrainer:
    """Trains on packed micro-batches in their given order, with the optimizer and the schedule of LLaVA's trainer.

    Args:
        model: The result of `prepare_for_training`. It is moved to the device, and sharded if the launcher asks for it.
        dataset: The micro-batches of all epochs and processes.
        config: The hyperparameters.
        learning_rate: The peak learning rate.
        device_config: This process's device and the compute dtype.
        distributed_context: The processes that share each batch.
        checkpoint_directory: Holds the checkpoints.

    Attributes:
        losses: The loss of every completed step.
    """

    def __init__(
        self,
        model: Any,
        dataset: PackedMicroBatchDataset,
        config: RetrainConfig,
        learning_rate: float,
        device_config: DeviceConfig,
        distributed_context: DistributedContext,
        checkpoint_directory: Path,
    ) -> None:
        self.model = model.train()
        self.dataset = dataset
        self.config = config
        self.learning_rate = learning_rate
        self.device_config = device_config
        self.distributed_context = distributed_context
        self.checkpoint_directory = checkpoint_directory
        self.losses: list[float] = []
        self._seeds_micro_batches = True
        self._reducer: GradientReducer | None = None
        if should_shard(distributed_context.world_size):
            logger.info(f"Sharding the model over {distributed_context.world_size} processes with FSDP2")
            shard_model(model, device_config, distributed_context.world_size)
        else:
            model.to(device_config.device)
            self._reducer = GradientReducer(distributed_context)
        self.parameters = get_trainable_parameters(model)
        self.optimizer = self._build_optimizer()

    def train_or_resume(self, *, save_last_step: bool = True) -> TrainingHistory:
        """Train from the last complete checkpoint, if there is one. The last step's checkpoint has only the weights.

        Raises:
            ConfigError: If a loss or a gradient is not finite.
            DataError: If the checkpoint cannot be read.
            OutputError: If a checkpoint cannot be written.
        """
        context, step_count = self.distributed_context, len(self.dataset.batches)
        if resume_path := context.run_on_main_process(lambda: find_latest_checkpoint(self.checkpoint_directory)):
            logger.info(f"Resuming from {resume_path}")
            self._load_checkpoint(resume_path)
        first_index = len(self.losses) * self.dataset.accumulation_steps * context.world_size + context.rank
        loader = DataLoader(
            self.dataset,
            batch_size=None,
            sampler=range(first_index, len(self.dataset), context.world_size),
            generator=torch.Generator(),  # leaves the global random state unchanged
            num_workers=min(_MAX_LOADER_WORKERS, self.device_config.num_workers),
            pin_memory=self.device_config.is_gpu,
        )
        start_time = end_time = time.perf_counter()
        micro_batches = iter(loader)
        with create_progress_bar("retraining", step_count, "step", len(self.losses)) as progress_bar:
            for step in range(len(self.losses) + 1, step_count + 1):
                self.losses.append(self._run_step(list(islice(micro_batches, self.dataset.accumulation_steps))))
                end_time = time.perf_counter()
                progress_bar.set_postfix_str(f"loss {self.losses[-1]:.3f}", refresh=False)
                progress_bar.update()
                if save_last_step if step == step_count else step % self.config.save_steps == 0:
                    tensors = self._iter_checkpoint_tensors(with_optimizer=step < step_count)
                    save_checkpoint(self.checkpoint_directory, self.losses, tensors, context)
        return TrainingHistory(self.losses, end_time - start_time)

    def _build_optimizer(self) -> torch.optim.AdamW:
        groups: dict[float, list[Tensor]] = {}
        for name, parameter in self.parameters.items():
            is_lora_projector = self.config.tuning_mode == "lora" and "projector" in name
            peak_learning_rate = LORA_PROJECTOR_LEARNING_RATE if is_lora_projector else self.learning_rate
            groups.setdefault(peak_learning_rate, []).append(parameter)
        return torch.optim.AdamW(
            [{"params": parameters, "peak_lr": peak_lr} for peak_lr, parameters in groups.items()],
            weight_decay=0.0,
            fused=True,
        )

    def _run_step(self, micro_batches: list[dict[str, Any]]) -> float:
        """Update the weights, and return the mean loss over the labels of all processes."""
        context, reducer, step = self.distributed_context, self._reducer, len(self.losses)
        local_label_count = sum(int((inputs["labels"] != IGNORE_INDEX).sum()) for inputs in micro_batches)
        label_count = max(1, sum(context.all_gather_json(local_label_count)))
        if reducer:
            reducer.begin_step(list(self.parameters.values()))
        losses = []
        for index, inputs in enumerate(micro_batches):
            if self._seeds_micro_batches:  # so that neither resuming nor the world size changes LoRA's dropout
                entropy = [self.config.seed, step, index * context.world_size + context.rank]
                torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
            loss = self._compute_loss_sum(inputs) / label_count
            if reducer and index + 1 == len(micro_batches):
                reducer.start_reduction()
            (context.world_size * loss).backward()  # DDP and FSDP average over the processes
            losses.append(loss.detach())
        if reducer:  # In a text-only step the projector gets a zero gradient, so that Adam's momentum applies.
            reducer.finish_reduction()
        gradient_norm = torch.nn.utils.clip_grad_norm_(list(self.parameters.values()), MAX_GRAD_NORM)
        factor = self.config.compute_learning_rate_factor(step, len(self.dataset.batches))
        for group in self.optimizer.param_groups:
            group["lr"] = factor * group["peak_lr"]
        self.optimizer.step()
        self.optimizer.zero_grad()
        step_loss = sum(context.all_gather_json(torch.stack(losses).sum().item()))
        # A finite loss can have a gradient that is not, and this step's weights may be saved before the next loss.
        for name, value in (("loss", step_loss), ("gradient", gather_tensor(gradient_norm).item())):
            if not math.isfinite(value):
                raise ConfigError(
                    f"The {name} of step {step + 1:,} is not finite. The learning rate, {self.learning_rate:g}, may be "
                    "too high: lower --rate."
                )
        return step_loss

    def _compute_loss_sum(self, inputs: dict[str, Any]) -> Tensor:
        inputs = {
            name: value.to(self.device_config.device, non_blocking=True) if isinstance(value, Tensor) else value
            for name, value in inputs.items()
        }
        labels = inputs.pop("labels")
        with self.device_config.autocast():
            logits = self.model(**inputs).logits
        return functional.cross_entropy(logits[0].float(), labels[0], ignore_index=IGNORE_INDEX, reduction="sum")

    def _iter_checkpoint_tensors(self, *, with_optimizer: bool) -> Iterator[tuple[str, dict[str, Tensor]]]:
        for name, parameter in self.parameters.items():
            tensors = {WEIGHT_KEY: parameter.detach(), **(self.optimizer.state[parameter] if with_optimizer else {})}
            yield name, {key: gather_tensor(tensor) for key, tensor in tensors.items()}

    @torch.no_grad()
    def _load_checkpoint(self, directory: Path) -> None:
        checkpoint = open_checkpoint(directory, self.parameters)
        self.losses = checkpoint.losses
        device = self.device_config.device
        self._seeds_micro_batches = not checkpoint.restore_random_state(device, self.distributed_context)
        for name, parameter in self.parameters.items():
            tensors = checkpoint.read_parameter(name, parameter.shape)
            parameter.copy_(shard_like(tensors.pop(WEIGHT_KEY), parameter))
            self.optimizer.state[parameter] = {
                key: tensor.to(parameter.device, copy=True) if key == STEP_KEY else shard_like(tensor, parameter)
                for key, tensor in tensors.items()
            }
