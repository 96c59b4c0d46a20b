"""`retrain_llava`: validates the components and the records, then trains with one of two backends."""

from __future__ import annotations

import math
import os
import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from ..errors import ConfigError, OutputError
from ..files import check_output_available
from ..runtime import DeviceConfig, open_runtime
from ..utils import (
    PathLike,
    get_installed_version,
    is_package_installed,
    logger,
    require_packages,
    require_transformers_5,
)
from .chat_template import ConversationTokenizer
from .components import load_pretrained_llava, open_components
from .config import DEFAULT_LANGUAGE_MODEL, DEFAULT_PROJECTOR, RetrainConfig, RetrainResult
from .conversations import (
    UNSUPPORTED_MEDIA_REASON,
    compute_records_hash,
    read_records_ignoring_media,
    read_supported_records,
)
from .filtering import drop_records, find_invalid_image_records, find_unsupervised_records
from .llava_backend import (
    check_llava_backend,
    count_llava_gpus,
    prepare_llava_command,
    run_llava_command,
    select_remote_gpu,
)
from .model_builder import load_tokenizer
from .run_metadata import check_run_metadata, read_saved_records_hash, write_run_metadata
from .sharding import check_sharding_support


def retrain_llava(
    tower: PathLike,
    data: PathLike,
    images: PathLike,
    out: PathLike,
    *,
    language_model: PathLike | None = None,
    projector: PathLike | None = None,
    model: PathLike | None = None,
    codebase: str | None = None,
    tune: str | None = None,
    batch: int | None = None,
    epochs: int | None = None,
    rate: float | None = None,
    max_length: int | None = None,
    seed: int | None = None,
    per_pass: int | None = None,
    save_steps: int | None = None,
    checkpointing: bool | None = None,
    skip_missing: bool = False,
    force: bool = False,
    dry_run: bool = False,
    print_command: bool = False,
    gpus: int | None = None,
    device: str | None = None,
    precision: str | None = None,
) -> RetrainResult:
    """Run LLaVA-1.5's second training stage on `tower`. The same call resumes an interrupted run.

    Args:
        tower: The vision tower, which stays frozen.
        data: The conversations, in LLaVA's JSON format.
        images: The directory that the records' image names are relative to.
        out: A new directory for the model.
        language_model: A Llama model. Defaults to Vicuna-7B v1.5.
        projector: A first-stage projector, or `new` for a random one. Defaults to LLaVA-1.5's for Vicuna-7B.
        model: A pretrained LLaVA to start from, in place of `language_model` and `projector`.
        codebase: `original` or `transformers`. Defaults to `original` if `llava` is installed or with `print_command`.
        tune: What is trained: `all`, `lora` or `projector`. Defaults to `projector` with `model`, and else to `all`.
        batch: The batch size, over all processes. Defaults to 128.
        epochs: The number of epochs. Defaults to 1.
        rate: The peak learning rate. Defaults to 2e-5 for `all`, 1e-3 for only a new projector, and else to 2e-4.
        max_length: The maximum tokens per record, including the image's. Defaults to 2048.
        seed: The random seed. Defaults to 42.
        per_pass: The micro-batch size. Defaults to 16.
        save_steps: The steps between checkpoints. Defaults to 500.
        checkpointing: Whether to use gradient checkpointing. Defaults to True on a GPU.
        skip_missing: Drop the records with a missing or unreadable image or with other media, instead of raising.
        force: Skip the lineage check, and accept a tower that failed validation.
        dry_run: Run every check, and write nothing.
        print_command: Prepare `out` for LLaVA's `train.py`, and return its command without running it.
        gpus: The number of GPUs for LLaVA's `train.py`. Defaults to all.
        device: A torch device. Defaults to a GPU if there is one.
        precision: `bf16` or `fp32`. Defaults to bf16 if the device supports it.

    Returns:
        The record counts and, after training, the losses and the code that loads `out`.

    Raises:
        ConfigError: If an option is invalid, `out` belongs to another run, or training diverges or runs out of memory.
        DataError: If a record, an image or a model file is missing or malformed.
        IncompatibleTowerError: If `tower` does not match the projector or `model`.
    """
    config = RetrainConfig.from_dict(
        {
            "tune": "projector" if tune is None and model else tune,
            "batch": batch,
            "epochs": epochs,
            "rate": rate,
            "max_length": max_length,
            "seed": seed,
            "per_pass": per_pass,
            "save_steps": save_steps,
            "checkpointing": checkpointing,
        }
    )
    if model and (language_model or projector):
        raise ConfigError("--model includes a language model and a projector. Omit --language-model and --projector.")
    has_llava_package = is_package_installed("llava")
    codebase = codebase or ("original" if has_llava_package or print_command else "transformers")
    _check_backend_options(codebase, config, print_command, gpus, precision)
    uses_llava_backend = codebase == "original"
    print_command = print_command or (uses_llava_backend and not has_llava_package)
    # A command that is printed for `gpus` may run on another machine, so no local GPU is needed.
    targets_remote_gpus = print_command and gpus is not None
    output_directory = Path(out)
    image_directory = Path(images)
    checkpoint_directory = output_directory if uses_llava_backend else Path(f"{os.path.abspath(out)}.checkpoints")

    with open_runtime(
        device="cpu" if targets_remote_gpus else device,
        precision=None if targets_remote_gpus else precision,
        output_path=None if dry_run else output_directory,
        check_output=partial(_check_output_directory, output_directory, uses_llava_backend),
    ) as (distributed_context, device_config):
        if targets_remote_gpus:
            device_config = DeviceConfig(select_remote_gpu(device), torch.bfloat16)
        gpu_count = count_llava_gpus(device, gpus, device_config) if uses_llava_backend else 1
        if uses_llava_backend and (distributed_context.world_size > 1 or config.batch_size % gpu_count):
            raise ConfigError(
                "LLaVA's train.py must be launched by one process, on a number of GPUs that divides "
                f"{config.batch_size} (--batch), but the world size is {distributed_context.world_size} and --gpus is "
                f"{gpu_count}."
            )

        saved_records_hash = read_saved_records_hash(checkpoint_directory)
        supported_records, unparsed_counts = read_supported_records(data, skip_missing or bool(saved_records_hash))
        # Release 0.1.0 trained on records with unsupported media. A run whose hash includes them keeps them.
        may_keep_media = bool(saved_records_hash) and UNSUPPORTED_MEDIA_REASON in unparsed_counts
        all_records = read_records_ignoring_media(data) if may_keep_media else supported_records
        if not uses_llava_backend:
            _check_transformers_backend(distributed_context.world_size)
        invalid_image_indices = distributed_context.run_on_main_process(
            lambda: find_invalid_image_records(all_records, image_directory, skip_missing)
        )
        if model is None:
            components = open_components(
                tower, language_model or DEFAULT_LANGUAGE_MODEL, projector or DEFAULT_PROJECTOR, force
            )
        else:
            components = load_pretrained_llava(tower, model, codebase, force)
        tokenizer = ConversationTokenizer(load_tokenizer(components), components.image_token_count, config.max_length)
        unsupervised_indices = find_unsupervised_records(all_records, tokenizer, config.tuning_mode == "projector")
        dropped_indices = {**invalid_image_indices, **unsupervised_indices}
        records, dropped_counts = drop_records(all_records, dropped_indices)
        if may_keep_media and compute_records_hash(records) == saved_records_hash:
            del unparsed_counts[UNSUPPORTED_MEDIA_REASON]
        elif may_keep_media:
            records, dropped_counts = drop_records(supported_records, dropped_indices)
        dropped_counts = {**unparsed_counts, **dropped_counts}
        if uses_llava_backend:
            needs_deepspeed = not print_command and (device_config.is_gpu or config.tuning_mode != "all")
            check_llava_backend(components, records, config, needs_deepspeed)

        run_metadata = {
            "codebase": codebase,
            **components.compute_hashes(),
            "data": compute_records_hash(records),
            **config.get_resume_fields(),
        }
        distributed_context.run_on_main_process(lambda: check_run_metadata(checkpoint_directory, run_metadata))
        step_count = config.epoch_count * math.ceil(len(records) / config.batch_size)
        result = RetrainResult(output_directory, codebase, len(records), step_count, dropped_counts)
        logger.info(
            f"{result.counts_text} {step_count:,} steps of {config.batch_size}, tuning {config.tuning_mode}, "
            f"codebase {codebase}."
        )
        if dry_run:
            return result

        distributed_context.run_on_main_process(lambda: write_run_metadata(checkpoint_directory, run_metadata))
        if uses_llava_backend:
            command = prepare_llava_command(
                components, records, image_directory, config, device_config, gpu_count, output_directory
            )
            result = replace(result, command=shlex.join(command))
            if print_command:
                logger.warning("Nothing is trained yet. Run this command where the `llava` package is installed:")
                return result
            history, load_snippet = run_llava_command(command, components, config, output_directory)
        else:
            from .transformers_backend import retrain_with_transformers  # needs transformers 5

            history, load_snippet = retrain_with_transformers(
                components,
                records,
                tokenizer,
                image_directory,
                config,
                device_config,
                distributed_context,
                checkpoint_directory,
                output_directory,
            )
        return replace(result, trained=True, losses=history.losses, seconds=history.seconds, usage=load_snippet)


def _check_backend_options(
    codebase: str, config: RetrainConfig, print_command: bool, gpu_count: int | None, precision: str | None
) -> None:
    if codebase not in ("original", "transformers"):
        raise ConfigError(f"`codebase` must be original or transformers, not {codebase!r}.")
    if precision == "fp16":
        raise ConfigError("Retraining runs in bf16 or fp32, but --precision is fp16.")
    if gpu_count is not None and gpu_count < 1:
        raise ConfigError(f"--gpus must be at least 1, not {gpu_count}.")
    if codebase == "original":
        require_packages("Checking the data", "transformers")
        return
    if print_command or gpu_count:
        raise ConfigError("--print-command and --gpus are for --codebase original. Use `accelerate launch` for GPUs.")
    lora_packages = ["peft"] if config.tuning_mode == "lora" else []
    require_packages("Retraining", "transformers", *lora_packages)


def _check_transformers_backend(world_size: int) -> None:
    """Check the versions of transformers and torch, before the images are decoded and the model is loaded."""
    import transformers

    require_transformers_5("LLaVA for --codebase transformers")
    if not transformers.utils.is_torch_available():
        raise ConfigError(
            f"--codebase transformers needs a torch that transformers {get_installed_version('transformers')} "
            f"supports, but {get_installed_version('torch')} is installed. Upgrade torch to 2.7 or later."
        )
    check_sharding_support(world_size)


def _check_output_directory(output_directory: Path, uses_llava_backend: bool) -> None:
    """LLaVA's `train.py` keeps its checkpoints in the output directory, which may therefore exist."""
    if not uses_llava_backend:
        check_output_available(output_directory, is_directory=True)
    elif (output_directory / "trainer_state.json").exists():
        raise OutputError(f"{output_directory} holds a finished run, and was not changed. Pass another --out.")
