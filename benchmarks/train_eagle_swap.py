"""eagle-swap's run in train.py. Takes a `TrainConfig` as JSON, and prints its measurements as JSON."""

from __future__ import annotations

import json
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from common import HAS_GPU, get_peak_memory_gb, release_memory, time_call
from torch import profiler
from train_config import TrainConfig

from eagle_swap.base_model import BaseModelComponents, load_base_model
from eagle_swap.base_model.open_clip import wrap_open_clip_model
from eagle_swap.runtime import DeviceConfig, DistributedContext, limit_gpu_memory
from eagle_swap.tower import TowerArchitecture
from eagle_swap.train.api import build_trainer
from eagle_swap.train.output_paths import OutputPaths
from eagle_swap.train.tracking import MetricsRecord
from eagle_swap.train.trainer import Trainer

PROFILED_OPERATOR_COUNT = 12
_MAX_OPERATOR_NAME_LENGTH = 60


class LastStepReached(Exception):
    """Ends training before the final checkpoint and validation, which the baseline does not have."""


def count_flops_per_image(architecture: TowerArchitecture, rank: int) -> float:
    """Count the tower's matrix products between projection updates: forward, input gradient and projected gradient."""
    hidden_size, intermediate_size = architecture.hidden_size, architecture.intermediate_size
    token_count = architecture.grid_size**2 + architecture.class_token_count
    weight_count = 4 * hidden_size**2 + 2 * hidden_size * intermediate_size
    dimension_sum = 8 * hidden_size + 2 * intermediate_size
    flops_per_token = 4 * weight_count + 2 * rank * dimension_sum + 12 * token_count * hidden_size
    return architecture.block_count * token_count * flops_per_token


def load_base(config: TrainConfig) -> BaseModelComponents:
    if config.tower == "siglip":
        return load_base_model(config.siglip_name)
    return wrap_open_clip_model(f"{config.tower}:random", *config.build_open_clip())


def run_steps(trainer: Trainer) -> list[MetricsRecord]:
    """Run all steps, and return their metrics."""

    def stop_at_last_step(_record: MetricsRecord) -> None:
        if trainer.state.is_at_last_step:
            raise LastStepReached

    with suppress(LastStepReached):
        trainer.train(tracker=stop_at_last_step)
    return [record for record in trainer.state.metrics_history if "images_per_s" in record]


def count_synchronizations(action: Callable[[], object]) -> int:
    """Return the number of times that `action` waits for the GPU, as far as torch's debug mode detects them."""
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            action()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught_warnings)


def profile_step(trainer: Trainer) -> dict[str, Any]:
    """Profile one step on preloaded images, and return the percentage of time in the slowest kernels or operators."""
    train_step, micro_batch_size, batch_size = trainer.train_step, trainer.micro_batch_size, trainer.state.plan.batch
    loader = train_step.build_loader(trainer.split.train_dataset, training=True)
    micro_batch = loader.load_batch(trainer.sampler.iter_samples(range(micro_batch_size)))
    micro_batches = [micro_batch.pin_memory() if HAS_GPU else micro_batch] * (batch_size // micro_batch_size)
    activity = profiler.ProfilerActivity.CUDA if HAS_GPU else profiler.ProfilerActivity.CPU
    run_step = partial(train_step.step, micro_batches, batch_size, trainer.recipe.rate, micro_batch_size)
    with profiler.profile(activities=[activity]) as profile:
        seconds, _ = time_call(run_step)
    seconds_by_name: dict[str, float] = {}
    for event in profile.key_averages():
        name = event.key[:_MAX_OPERATOR_NAME_LENGTH]
        microseconds = event.self_device_time_total if HAS_GPU else event.self_cpu_time_total
        seconds_by_name[name] = seconds_by_name.get(name, 0) + microseconds / 1e6
    slowest_names = sorted(seconds_by_name, key=seconds_by_name.__getitem__, reverse=True)[:PROFILED_OPERATOR_COUNT]
    return {
        "step_s": seconds,
        "synchronizations": count_synchronizations(run_step) if HAS_GPU else None,
        "busy_s": sum(seconds_by_name.values()),
        "percent_of_step": {name: 100 * seconds_by_name[name] / seconds for name in slowest_names},
    }


def measure_training(config: TrainConfig) -> dict[str, Any]:
    """Train, and return the seconds and loss of each step, the peak memory and the micro-batch size."""
    device_config = DeviceConfig.from_options(low_memory=config.low_memory)
    recipe, base = config.build_recipe(), load_base(config)
    release_memory()
    with tempfile.TemporaryDirectory() as temp_directory, limit_gpu_memory(device_config.device, config.gpu_memory):
        trainer = build_trainer(
            base=base,
            runner=None,
            recipe=recipe,
            split=config.load_split(),
            output_paths=OutputPaths(Path(temp_directory) / "eagle.pt"),
            steps=config.step_count,
            minutes=None,
            device_config=device_config,
            distributed_context=DistributedContext(),
        )
        if HAS_GPU:  # The planner compiles every GPU run that takes more than a few minutes.
            trainer.train_step.encoder.compile_block()
        step_records = run_steps(trainer)
        results = {
            "step_seconds": [config.batch_size / record["images_per_s"] for record in step_records],
            "losses": [record["contrastive"] + record["sigmoid"] for record in step_records],
            "peak_gb": get_peak_memory_gb(),
            "micro_batch_size": trainer.micro_batch_size,
            "checkpointing": trainer.train_step.encoder.checkpointing,
            "flops_per_image": count_flops_per_image(base.architecture, recipe.rank),
        }
        return {**results, "profile": profile_step(trainer)} if config.profile else results


if __name__ == "__main__":
    print(json.dumps(measure_training(TrainConfig.from_json(sys.argv[1]))))
