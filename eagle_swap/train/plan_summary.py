"""Formats the plan that `train` logs before it starts."""

from __future__ import annotations

from ..data import DatasetSplit
from ..utils import escape_control_characters, format_bytes, format_count, format_decimal, format_duration
from .acceptance_cost import describe_acceptance_check
from .config import Recipe
from .multi_host import MultiHostTrainStep
from .planner import TrainingPlan
from .time_budget import DurationEstimate
from .train_step import TrainStep
from .validation import Validator
from .view import TileStatistics, TrainingView

_MIN_USEFUL_STEP_COUNT = 10


def format_plan(
    plan: TrainingPlan,
    split: DatasetSplit,
    train_step: TrainStep,
    validator: Validator,
    *,
    view_description: str | None,
    micro_batch_size: int,
    required_bytes: int,
    duration: DurationEstimate,
    budget_warning: str | None,
) -> str:
    """Return the plan as text. `split` has all held-out images, and `duration` is that of the rest of the run."""
    recipe = train_step.recipe
    lines = {
        "base": f"{train_step.base.name}: {train_step.base.architecture}",
        "hosts": _describe_hosts(train_step) if isinstance(train_step, MultiHostTrainStep) else None,
        "data": _describe_data(split),
        "view": view_description,
        "loss": " + ".join(f"{weight:g} x {name}" for name, weight in recipe.loss_weights.items()),
        "trainable": _describe_trainable_parameters(plan, recipe),
        "schedule": _describe_schedule(plan, recipe, len(split.train_indices)),
        "validation": _describe_validation(validator, len(split.validation_indices)),
        "acceptance": describe_acceptance_check(validator),
        "device": _describe_device(train_step, micro_batch_size),
        "disk": f"up to {format_bytes(required_bytes)} for the checkpoint and the tower files",
        "expected": _describe_duration(duration, train_step.encoder.is_compiled),
        "warning": budget_warning,
    }
    return "Plan\n" + "\n".join(
        f"  {label:<11}{escape_control_characters(text)}" for label, text in lines.items() if text
    )


def describe_view(view: TrainingView, tile_statistics: TileStatistics) -> str | None:
    """Return the plan's line on the view, or None for a base that never tiles."""
    if view.tiles:
        return (
            f"tiled, as the host's processor prepares images: {tile_statistics.mean_count:.1f} tiles per image, "
            f"at most {tile_statistics.max_count}"
        )
    return view.untiled_reason and f"untiled, since {view.untiled_reason}"


def describe_budget_shortfall(
    plan: TrainingPlan, minutes: float, tile_statistics: TileStatistics, *, is_reduced: bool, is_exceeded: bool
) -> str | None:
    """Return a warning with remedies if the time limit `minutes` is too short for a useful run.

    Args:
        plan: The plan under that limit.
        minutes: The value of `--minutes`.
        tile_statistics: The tiles per image, by which an untiled run is faster.
        is_reduced: Whether the limit reduced the number of steps.
        is_exceeded: Whether the plan takes longer than the limit.
    """
    steps = format_count(plan.steps, "step")
    if is_exceeded:
        text = f"--minutes {minutes:g} is not enough for {steps} and validation, so the run will take longer"
    elif is_reduced and plan.steps < _MIN_USEFUL_STEP_COUNT:
        text = f"--minutes {minutes:g} allows only {steps}, which is unlikely to improve the tower"
    else:
        return None
    remedy = f", or pass --no-tiles, which is about {tile_statistics.mean_count:.0f} times faster" if plan.tiles else ""
    return f"{text}. Raise --minutes{remedy}."


def _describe_hosts(train_step: MultiHostTrainStep) -> str:
    labels = [host.label for host in train_step.hosts]
    text = " + ".join(f"{weight:g} x {label}" for weight, label in zip(train_step.host_weights, labels))
    text += ", each on every image"
    if offloaded_indices := train_step.pool.offloaded_indices:
        text += f"; offloaded between their turns: {', '.join(labels[index] for index in offloaded_indices)}"
    return text


def _describe_validation(validator: Validator, held_out_count: int) -> str:
    image_count = len(validator.image_indices)
    if image_count == held_out_count:
        return f"{validator.subject} on {image_count:,} held-out images"
    return f"{validator.subject} on {image_count:,} of {held_out_count:,} held-out images, to fit --minutes"


def _describe_duration(duration: DurationEstimate, is_compiled: bool) -> str:
    text = f"about {format_duration(duration.total_seconds)}"
    if is_compiled:
        text += ", less once compiled"
    return f"{text}, of which {format_duration(duration.checking_seconds)} for validation and acceptance"


def _describe_data(split: DatasetSplit) -> str:
    dataset = split.train_dataset
    annotation_count = len(dataset.get_mask_indices_for_images(split.train_indices))
    text = f"{len(split.train_indices):,} images, {annotation_count:,} {dataset.use}, {len(dataset.classes)} classes"
    return f"{text}, model-labelled by {dataset.labelled_by}" if dataset.labelled_by else text


def _describe_trainable_parameters(plan: TrainingPlan, recipe: Recipe) -> str:
    text = f"blocks {plan.first_block + 1} to {plan.end_block}"
    if recipe.tune_text:
        text += " and the text encoder"
    return f"{text}, GaLore rank {recipe.rank}" if recipe.rank else f"{text}, at full rank"


def _describe_schedule(plan: TrainingPlan, recipe: Recipe, image_count: int) -> str:
    epochs = format_decimal(plan.sample_count / image_count)
    text = f"{format_count(plan.steps, 'step')} of {format_count(plan.batch, 'image')} ({epochs} epochs)"
    text += f", learning rate {recipe.rate:g}"
    return f"{text}, never reached: the warm-up is longer than the run" if plan.warmup > plan.steps else text


def _describe_device(train_step: TrainStep, micro_batch_size: int) -> str:
    text = f"{train_step.device_config}, micro-batch size {micro_batch_size}"
    if train_step.distributed_context.world_size > 1:
        text = f"{train_step.distributed_context.world_size} x {text}"
    return f"{text}, activations checkpointed" if train_step.encoder.checkpointing else text
