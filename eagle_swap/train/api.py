"""`train` and `plan_training`: validate the options, load the inputs, plan the run, train and export."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from ..data import DatasetInput, DatasetSplit, ImageInput, open_image_store, resolve_dataset, split_dataset
from ..errors import ConfigError
from ..files import find_existing_parent
from ..inference import InferenceEngine
from ..runtime import open_runtime
from ..utils import PathLike, logger, require_packages
from .bases import BaseInput, BaseLoader, LoadedBases, list_base_specs, select_device
from .builder import build_trainer
from .checkpointing import open_checkpoint
from .config import Recipe, parse_overrides
from .export import TrainResult, export_results
from .input_checks import check_training_inputs
from .losses import get_loss_class, get_loss_requirements, list_loss_names
from .output_paths import OutputPaths
from .planner import DEFAULT_CPU_MINUTES, TrainingPlan
from .tracking import open_tracker
from .trainer import Trainer
from .view import needs_untiled_images

DEFAULT_HOST_RECIPE = "grounded"
MAX_VALIDATION_IMAGES = 256


def train(
    base: BaseInput | Sequence[BaseInput],
    data: DatasetInput,
    out: PathLike,
    *,
    processor: Any = None,
    val: DatasetInput | None = None,
    images: PathLike | None = None,
    use: str = "masks",
    mask_orientation: str | None = None,
    exclude: ImageInput | Sequence[ImageInput] = (),
    recipe: Recipe | Mapping[str, Any] | PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    seed: int | None = None,
    tiles: bool | None = None,
    lender: PathLike | None = None,
    codebase: str | None = None,
    bits: int | None = None,
    shard_host: bool | None = None,
    gpu_memory: float | None = None,
    lean: bool = False,
    device: str | None = None,
    precision: str | None = None,
    log_to: str | None = None,
) -> TrainResult:
    """Fine-tune the vision tower of `base` on `data`. The same call resumes an interrupted run.

    Args:
        base: A host, or a CLIP-like model of transformers or open_clip. A list of hosts that share a tower trains one
            tower for all of them. A host or a CLIP of transformers may be a loaded model, which is left unchanged.
        data: The training annotations: a COCO or LVIS file, an Open Images or Pascal VOC directory, or a list of
            records with PIL images, as for `resolve_dataset`.
        out: The tower file to create: a `torch.save` file if it ends in `.pt`, and otherwise safetensors. The
            checkpoint, the metrics, the model card and the last step's tower are written next to it.
        processor: The processor of a loaded `base`. If `base` is a list, a list with None for each name.
        val: The validation annotations. Defaults to an eighth of `data`, held out.
        images: The image directory, if it is not in a default location.
        use: The annotations to train on: `masks`, `boxes` or `labels`.
        mask_orientation: For images with an EXIF rotation, whether the masks match the `stored` pixels or the
            `upright` image.
        exclude: Question files, image directories or PIL images. Those images and their copies are not trained on.
        recipe: A `Recipe`, the name of a built-in recipe, a YAML file, or a dict with the content of one. Defaults to
            the recipe of a resumed run, else to `grounded` for a host that supports inference, and else to `masks`.
        overrides: Values of recipe keys that replace those of `recipe`, as `--set` does.
        steps: The number of optimizer steps. Defaults to the recipe's epochs, reduced to fit `minutes`.
        minutes: The time budget for planning, training and validation, to which the steps and the validation images
            are reduced. Defaults to no limit, or to 27 on a CPU unless `steps` is given or `recipe` sets `epochs`.
        seed: Overrides the recipe's `seed`.
        tiles: Whether the host's processor splits the training and validation images into tiles. Defaults to the
            processor's setting, or to False if the recipe has a mask loss or random crops. It has no effect on a base
            that never tiles.
        lender: The parent model from which a host's head and text encoder are loaded.
        codebase: The library that implements the host, if it is not detected.
        bits: Quantizes the host's frozen language model to 4 or 8 bits.
        shard_host: Whether to shard the frozen language model over the processes with FSDP2. Defaults to sharding one
            that does not fit a GPU.
        gpu_memory: The limit on each process's GPU memory, in GB.
        lean: Whether to reduce memory use at the cost of speed.
        device: A torch device. Defaults to that of a loaded `base`, and otherwise to a GPU if there is one.
        precision: `bf16` or `fp32`. Defaults to bf16 if the device supports it.
        log_to: `tensorboard` or `wandb`, which then also receives the metrics.

    Returns:
        The paths of the written files and the validation result.

    Raises:
        ConfigError: If an option or the recipe is invalid or differs from that of the checkpoint, or an output exists.
        DataError: If the annotations, the images or the checkpoint cannot be read.
        IncompatibleTowerError: If `lender` does not match the host's tower, or several hosts do not share a tower.
        TrainingInterruptedError: If the run was interrupted after saving a checkpoint.
        AcceptanceError: If the tower failed the acceptance check. `out` is then not written.
    """
    start_time = time.perf_counter()
    with _open_trainer(
        base,
        data,
        out,
        processor=processor,
        val=val,
        images=images,
        use=use,
        mask_orientation=mask_orientation,
        exclude=exclude,
        recipe=recipe,
        overrides=overrides,
        steps=steps,
        minutes=minutes,
        seed=seed,
        tiles=tiles,
        lender=lender,
        codebase=codebase,
        bits=bits,
        shard_host=shard_host,
        gpu_memory=gpu_memory,
        lean=lean,
        device=device,
        precision=precision,
    ) as trainer:
        tracker_name = log_to if trainer.distributed_context.is_main_process else None
        with open_tracker(tracker_name, trainer.output_paths) as tracker:
            trainer.train(tracker)
            return export_results(trainer, time.perf_counter() - start_time)


def plan_training(
    base: BaseInput | Sequence[BaseInput],
    data: DatasetInput,
    out: PathLike,
    *,
    processor: Any = None,
    val: DatasetInput | None = None,
    images: PathLike | None = None,
    use: str = "masks",
    mask_orientation: str | None = None,
    exclude: ImageInput | Sequence[ImageInput] = (),
    recipe: Recipe | Mapping[str, Any] | PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    seed: int | None = None,
    tiles: bool | None = None,
    lender: PathLike | None = None,
    codebase: str | None = None,
    bits: int | None = None,
    shard_host: bool | None = None,
    gpu_memory: float | None = None,
    lean: bool = False,
    device: str | None = None,
    precision: str | None = None,
) -> TrainingPlan:
    """Run the checks of `train` and log its plan and expected duration, without training or writing a file.

    The arguments are those of `train`, without `log_to`.

    Returns:
        The plan that `train` would follow. If `out` has a checkpoint, this is the plan of that run.

    Raises:
        ConfigError: If an option or the recipe is invalid or differs from that of the checkpoint, or an output exists.
        DataError: If the annotations, the images or the checkpoint cannot be read.
        IncompatibleTowerError: If `lender` does not match the host's tower, or several hosts do not share a tower.
    """
    with _open_trainer(
        base,
        data,
        out,
        processor=processor,
        val=val,
        images=images,
        use=use,
        mask_orientation=mask_orientation,
        exclude=exclude,
        recipe=recipe,
        overrides=overrides,
        steps=steps,
        minutes=minutes,
        seed=seed,
        tiles=tiles,
        lender=lender,
        codebase=codebase,
        bits=bits,
        shard_host=shard_host,
        gpu_memory=gpu_memory,
        lean=lean,
        device=device,
        precision=precision,
    ) as trainer:
        return trainer.state.plan


@contextmanager
def _open_trainer(
    base: BaseInput | Sequence[BaseInput],
    data: DatasetInput,
    out: PathLike,
    *,
    processor: Any,
    val: DatasetInput | None,
    images: PathLike | None,
    use: str,
    mask_orientation: str | None,
    exclude: ImageInput | Sequence[ImageInput],
    recipe: Recipe | Mapping[str, Any] | PathLike | None,
    overrides: Mapping[str, Any] | None,
    steps: int | None,
    minutes: float | None,
    seed: int | None,
    tiles: bool | None,
    lender: PathLike | None,
    codebase: str | None,
    bits: int | None,
    shard_host: bool | None,
    gpu_memory: float | None,
    lean: bool,
    device: str | None,
    precision: str | None,
) -> Iterator[Trainer]:
    """Yield the trainer for the arguments of `train`, while holding the process group and the output lock."""
    require_packages("Training", "matplotlib")
    exclusions = [exclude] if isinstance(exclude, (str, os.PathLike, Image.Image)) else list(exclude)
    check_training_inputs([data, val, *exclusions], out, steps=steps, minutes=minutes, precision=precision)
    specs = list_base_specs(base, processor)
    requested_recipe = recipe if recipe is None or isinstance(recipe, Recipe) else Recipe.load(recipe)
    override_values = parse_overrides(overrides or {})
    if seed is not None and override_values.get("seed", seed) != seed:
        raise ConfigError(f"--seed is {seed}, but --set seed is {override_values['seed']}. Pass only one of them.")
    output_paths = OutputPaths(Path(out))
    with ExitStack() as stack:
        distributed_context, device_config = stack.enter_context(
            open_runtime(
                device=select_device(specs, device),
                precision=precision,
                low_memory=lean,
                gpu_memory=gpu_memory,
                output_path=output_paths.tower.with_suffix(""),
                check_output=output_paths.check_available,
            )
        )
        if distributed_context.is_main_process:
            output_paths.remove_temp_files()
        checkpoint_path = output_paths.checkpoint
        saved_state = open_checkpoint(checkpoint_path).state if checkpoint_path.exists() else None
        if saved_state and requested_recipe is None:
            requested_recipe = saved_state.build_recipe()
        has_requested_length = steps or override_values.get("epochs", requested_recipe and requested_recipe.epochs)
        if minutes is None and not device_config.is_gpu and not has_requested_length:
            minutes = DEFAULT_CPU_MINUTES
        if requested_recipe is not None:
            requested_recipe = requested_recipe.with_overrides(override_values)
            _check_host_count(requested_recipe, len(specs))
        is_format_1 = saved_state is not None and saved_state.format_version == 1
        split = stack.enter_context(_open_split(data, val, images, exclusions, use, mask_orientation, is_format_1))
        base_loader = BaseLoader(
            device_config,
            distributed_context,
            find_existing_parent(output_paths.tower),
            with_text=_needs_text_encoder(requested_recipe, override_values),
            trains_without_host=requested_recipe is not None and _trains_without_host(requested_recipe),
            lender=lender,
            codebase=codebase,
            bits=bits,
            shard_host=shard_host,
        )
        bases = stack.enter_context(base_loader.open_bases(specs))
        resolved_recipe = requested_recipe or _load_default_recipe(bases).with_overrides(override_values)
        _check_host_count(resolved_recipe, len(specs))
        _check_requirements(resolved_recipe, bases)
        yield build_trainer(
            bases.base,
            bases.runner,
            resolved_recipe if seed is None else replace(resolved_recipe, seed=seed),
            split,
            output_paths,
            steps,
            minutes,
            device_config,
            distributed_context,
            bits,
            tiles=tiles,
            base_provenance=bases.provenance,
            host_group=bases.host_group,
        )


@contextmanager
def _open_split(
    data: DatasetInput,
    val: DatasetInput | None,
    images: PathLike | None,
    exclusions: Sequence[ImageInput],
    use: str,
    mask_orientation: str | None,
    is_format_1: bool,
) -> Iterator[DatasetSplit]:
    """Yield the result of `split_dataset`. The files of in-memory images exist inside the block."""
    with ExitStack() as stack:
        exclude_paths = [path for path in exclusions if isinstance(path, (str, os.PathLike))]
        if len(exclude_paths) < len(exclusions):
            excluded_store = stack.enter_context(open_image_store())
            for image in exclusions:
                excluded_store.resolve(image)
            exclude_paths.append(excluded_store.directory)
        if not isinstance(data, (str, os.PathLike)) or not (val is None or isinstance(val, (str, os.PathLike))):
            if images is not None and not isinstance(data, (str, os.PathLike)):
                raise ConfigError("`images` is the directory of a dataset file, but `data` has records. Omit `images`.")
            store = stack.enter_context(open_image_store())
            data, use = resolve_dataset(data, store, use)
            if val is not None:
                val, _ = resolve_dataset(val, store, use, name="val")
        yield split_dataset(
            data,
            val,
            images,
            exclude_paths,
            MAX_VALIDATION_IMAGES,
            use,
            format_1=is_format_1,
            mask_orientation=mask_orientation,
        )


def _check_host_count(recipe: Recipe, host_count: int) -> None:
    if host_count > 1 and not recipe.requirements.host:
        raise ConfigError(
            f"--base names {host_count} hosts, but no loss of the recipe prompts a host, so its tower serves all of "
            "them anyway. Pass one --base, or a recipe such as grounded or guided."
        )


def _needs_text_encoder(recipe: Recipe | None, override_values: Mapping[str, Any]) -> bool | None:
    """Return `with_text` for `load_base_model`. Without a `recipe`, the default one depends on the base."""
    if recipe is not None:
        return recipe.requirements.text_encoder
    enabled_losses = [name for name in list_loss_names() if override_values.get(name)]
    return get_loss_requirements(enabled_losses).text_encoder or None


def _trains_without_host(recipe: Recipe) -> bool:
    return needs_untiled_images(recipe) and not recipe.requirements.host


def _load_default_recipe(bases: LoadedBases) -> Recipe:
    if bases.runner is None:
        return Recipe.load("masks")
    recipe = Recipe.load(DEFAULT_HOST_RECIPE)
    for runner in [host.runner for host in bases.host_group.hosts] if bases.host_group else [bases.runner]:
        generator = InferenceEngine(runner).generator
        if recipe.presence and not (generator.yes_token_ids and generator.no_token_ids):
            logger.info("The host has no single token for yes or no, so the recipe omits its `presence` loss.")
            recipe = replace(recipe, presence=0.0)
    return recipe


def _check_requirements(recipe: Recipe, bases: LoadedBases) -> None:
    """Raise `ConfigError` unless the base has what the recipe's losses require."""
    base = bases.base
    if recipe.requirements.host and bases.runner is None:
        loss_names = [name for name in recipe.loss_weights if get_loss_class(name).requirements.host]
        raise ConfigError(
            f"The recipe's {loss_names[0]} loss needs a host that supports inference in this environment, and "
            f"{base.name} is not such a host. Use --recipe masks."
        )
    if recipe.requirements.text_encoder and base.text_encoder is None:
        raise ConfigError(
            f"{base.name} has no text encoder, which the recipe's losses need. Name its parent CLIP with --lender."
        )
