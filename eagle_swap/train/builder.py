"""Builds the `Trainer` of a new or resumed run from loaded inputs, and logs its plan."""

from __future__ import annotations

import hashlib
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..adapters import ModelRunner
from ..base_model import BaseModelComponents
from ..data import DIGEST_SIZE, DatasetSplit
from ..errors import ConfigError
from ..evaluate import MIN_IMAGE_COUNT
from ..runtime import DeviceConfig, DistributedContext
from ..tower import Provenance, compute_fingerprint
from ..utils import logger
from .acceptance_cost import measure_acceptance_cost, sum_acceptance_costs
from .checkpointing import FORMAT_VERSION, TrainerState, check_run_identity, open_checkpoint
from .config import Recipe
from .disk_space import check_free_space, estimate_required_bytes
from .multi_host import HostGroup, MultiHostTrainStep
from .multi_host_validation import MultiHostValidator
from .output_paths import OutputPaths
from .plan_summary import describe_budget_shortfall, describe_view, format_plan
from .planner import (
    DEFAULT_EPOCHS,
    TrainingPlan,
    choose_batch_size,
    choose_trainable_blocks,
    choose_warmup_steps,
    count_distinct_views,
    should_compile,
)
from .throughput import measure_throughput, sum_throughputs
from .time_budget import DurationModel, fit_time_budget, list_step_counts
from .train_step import TrainStep
from .trainer import Trainer
from .validation import Validator
from .view import TileStatistics, compute_tile_statistics, select_training_view


def build_trainer(
    base: BaseModelComponents,
    runner: ModelRunner | None,
    recipe: Recipe,
    split: DatasetSplit,
    output_paths: OutputPaths,
    steps: int | None,
    minutes: float | None,
    device_config: DeviceConfig,
    distributed_context: DistributedContext,
    bits: int | None = None,
    *,
    tiles: bool | None = None,
    base_provenance: Provenance | None = None,
    host_group: HostGroup | None = None,
) -> Trainer:
    """Build the trainer for loaded inputs, and log its plan: a new one, or that of an existing checkpoint.

    Args:
        base: The base model.
        runner: Its host, if that supports inference.
        recipe: The recipe, whose requirements `base` and `runner` meet.
        split: The training and validation images.
        output_paths: The files of the run.
        steps: The number of steps, or None to derive it from the recipe's epochs and `minutes`.
        minutes: The time budget from this call on, or None for no limit.
        device_config: This process's device.
        distributed_context: The process group.
        bits: The quantization with which `runner` was loaded.
        tiles: As for `train`.
        base_provenance: The provenance of the tower of `base`, if it was itself fine-tuned.
        host_group: All hosts, starting with that of `base` and `runner`, if there are several.

    Raises:
        ConfigError: If the checkpoint is of a different run, `tiles` cannot be applied, the batch size is below the
            world size, or there is not enough GPU memory or disk space.
    """
    start_time = time.perf_counter()
    checkpoint = open_checkpoint(output_paths.checkpoint) if output_paths.checkpoint.exists() else None
    resumes_untiled = checkpoint is not None and "tiles" not in checkpoint.state.run_identity
    bases = [host.base for host in host_group.hosts] if host_group else [base]
    runners: list[ModelRunner | None] = [host.runner for host in host_group.hosts] if host_group else [runner]
    views = [select_training_view(tiles, other, recipe, resumes_untiled=resumes_untiled) for other in runners]
    view = max(views, key=lambda view: (view.tiles, view.untiled_reason is not None))
    undecodable_indices = checkpoint.state.undecodable_indices if checkpoint else _find_undecodable_images(split)
    run_identity = _build_run_identity(bases, recipe, split, steps, bits, undecodable_indices)
    if checkpoint:
        state = checkpoint.state
        check_run_identity(output_paths.checkpoint, state.run_identity, {**run_identity, "tiles": view.tiles}, recipe)
        # Format 1 gains the content hashes, but not `tiles`, so that its command continues to need no --no-tiles.
        state.run_identity = {**run_identity, **state.run_identity}
        batch_size = state.plan.batch
        blocks = range(state.plan.first_block, state.plan.end_block)
    else:
        batch_size = choose_batch_size(recipe, len(split.train_indices), device_config)
        blocks = choose_trainable_blocks(recipe, base, len(split.train_indices), device_config)
    world_size = distributed_context.world_size
    if batch_size < world_size:
        raise ConfigError(
            f"A batch of {batch_size} images cannot be sharded over {world_size} processes. Set the recipe's `batch` "
            f"to at least {world_size}, or start fewer processes."
        )
    format_version = checkpoint.state.format_version if checkpoint else FORMAT_VERSION
    step_arguments = (recipe, blocks, split.train_dataset, split.train_indices, device_config, distributed_context)
    train_step: TrainStep
    if host_group:
        train_step = MultiHostTrainStep(host_group, *step_arguments, host_tiles=[view.tiles for view in views])
    else:
        train_step = TrainStep(base, runner, *step_arguments, use_host_processor=format_version > 1, tiles=view.tiles)
    logger.info("Measuring the time per image, for the plan")
    local_model, tile_statistics = _measure_duration_model(train_step, split, batch_size, format_version)
    if isinstance(train_step, MultiHostTrainStep):
        train_step.balance_hosts()
    micro_batch_size = local_model.throughput.micro_batch_size
    # All processes need the same plan.
    model, planning_seconds = distributed_context.all_gather_object((local_model, time.perf_counter() - start_time))[0]
    budget_warning = None
    if checkpoint is None:
        step_counts = [steps] if steps else list_step_counts(model, recipe.epochs or DEFAULT_EPOCHS)
        budget_seconds = math.inf if minutes is None else 60 * minutes - planning_seconds
        step_count, image_count = fit_time_budget(model, step_counts, len(split.validation_indices), budget_seconds)
        warmup_steps = choose_warmup_steps(recipe, step_count)
        plan = TrainingPlan(batch_size, blocks.start, blocks.stop, step_count, warmup_steps, view.tiles, image_count)
        state = TrainerState({**run_identity, "tiles": view.tiles}, plan, undecodable_indices=undecodable_indices)
        if minutes is not None:
            is_exceeded = model.estimate_duration(step_count, image_count).total_seconds > budget_seconds
            budget_warning = describe_budget_shortfall(
                plan, minutes, tile_statistics, is_reduced=step_count < step_counts[0], is_exceeded=is_exceeded
            )
    train_step.views_repeat = state.plan.sample_count > model.view_count + batch_size
    if should_compile(state.plan, device_config):
        train_step.encoder.compile_block()
    limited_split = split.limit_validation(state.plan.validation_image_count)
    validator: Validator
    if isinstance(train_step, MultiHostTrainStep):
        validator = MultiHostValidator(train_step, limited_split, format_version)
    else:
        validator = Validator(train_step, limited_split, format_version)
    required_bytes = estimate_required_bytes(train_step, state, limited_split, output_paths)
    logger.info(
        format_plan(
            state.plan,
            split,
            train_step,
            validator,
            view_description=describe_view(view, tile_statistics),
            micro_batch_size=micro_batch_size,
            required_bytes=required_bytes,
            duration=model.estimate_duration(state.plan.steps - state.global_step, len(validator.image_indices)),
            budget_warning=budget_warning,
        )
    )
    distributed_context.run_on_main_process(lambda: check_free_space(output_paths.tower, required_bytes))
    trainer = Trainer(
        train_step=train_step,
        validator=validator,
        split=limited_split,
        state=state,
        output_paths=output_paths,
        micro_batch_size=micro_batch_size,
        base_provenance=base_provenance,
    )
    if checkpoint:
        logger.info(f"Resuming from step {state.global_step:,}, saved in {output_paths.checkpoint}")
        trainer.load_checkpoint(checkpoint)
    return trainer


def _measure_duration_model(
    train_step: TrainStep, split: DatasetSplit, batch_size: int, format_version: int
) -> tuple[DurationModel, TileStatistics]:
    """Time each host's training, and its validation on the images that `limit_validation` keeps under any time limit.

    Returns:
        The model for all hosts together, and the statistics of the host with the most tiles.
    """
    world_size = train_step.distributed_context.world_size
    throughputs, acceptance_costs, all_statistics = [], [], []
    needs_checkpointing = False
    for host_index in range(train_step.host_count):
        start_time = time.perf_counter()
        train_step.activate_host(host_index)
        train_step.device_config.synchronize()
        transfer_seconds = time.perf_counter() - start_time  # An offloaded host moves to the device in every step.
        tile_statistics = TileStatistics()
        if train_step.tiles:
            loader = train_step.build_loader(split.train_dataset, training=False)
            tile_statistics = compute_tile_statistics(loader, split.train_indices)
        per_device_batch_size = math.ceil(batch_size / world_size)
        throughput = measure_throughput(train_step, split, per_device_batch_size, tile_statistics, host_index)
        throughput = throughput.add_seconds_per_image(transfer_seconds / per_device_batch_size)
        needs_checkpointing |= train_step.encoder.checkpointing
        validator = Validator(train_step, split.limit_validation(MIN_IMAGE_COUNT), format_version)
        if (tile_seconds := validator.source.measure_frozen_copy_seconds()) is not None:
            throughput = replace(throughput, frozen_copy_seconds_per_image=tile_seconds * tile_statistics.mean_count)
        if acceptance_cost := measure_acceptance_cost(validator, throughput):
            acceptance_costs.append(acceptance_cost)
        throughputs.append(throughput)
        all_statistics.append(tile_statistics)
    train_step.encoder.checkpointing = needs_checkpointing
    namespace_count = len(set(train_step.cache_namespaces)) if isinstance(train_step, MultiHostTrainStep) else 1
    throughput = sum_throughputs(throughputs, namespace_count)
    estimate_seconds = None
    if acceptance_costs:
        estimate_seconds = sum_acceptance_costs(acceptance_costs, throughput.cache_capacity).estimate_seconds
    view_count = count_distinct_views(split, train_step.recipe)
    model = DurationModel(throughput, batch_size, len(split.train_indices), view_count, world_size, estimate_seconds)
    return model, max(all_statistics, key=lambda statistics: statistics.mean_count)


def _find_undecodable_images(split: DatasetSplit) -> list[int]:
    has_thumbnail = split.train_dataset.compute_image_hashes(split.train_indices)[:, DIGEST_SIZE:].any(axis=1)
    return split.train_indices[~has_thumbnail].tolist()


def _build_run_identity(
    bases: Sequence[BaseModelComponents],
    recipe: Recipe,
    split: DatasetSplit,
    steps: int | None,
    bits: int | None,
    undecodable_indices: list[int],
) -> dict[str, Any]:
    """Return the options and input hashes that a resumed run must match, under the keys of the checkpoint."""
    tower_fingerprint = compute_fingerprint(bases[0].weights)
    fingerprints = [{**tower_fingerprint, **(base.host.compute_fingerprint() if base.host else {})} for base in bases]
    fingerprint_bytes = b"".join(
        fingerprint[name].numpy().tobytes() for fingerprint in fingerprints for name in sorted(fingerprint)
    )
    decodable_indices = np.setdiff1d(split.train_indices, undecodable_indices)
    return {
        "base": hashlib.sha256(fingerprint_bytes).hexdigest(),
        "data": split.train_dataset.compute_hash(split.train_indices),
        "validation data": split.validation_dataset.compute_hash(split.validation_indices),
        "data content": split.train_dataset.compute_content_hash(decodable_indices),
        "validation content": split.validation_dataset.compute_content_hash(split.validation_indices),
        "steps": steps,
        "use": split.train_dataset.use,
        **recipe.to_dict(),
        # Quantization changes the answers with the original tower, which are measured once, before step 1.
        "bits": bits,
    }
