"""Retraining with LLaVA's `train.py`, as in the paper."""

from __future__ import annotations

import json
import os
import re
import secrets
import shlex
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..adapters import format_tower_directory_name, resolve_host
from ..checkpoint import save_tensors, scan_pretrained
from ..errors import AcceptanceError, ConfigError, DataError, IncompatibleTowerError, TrainingInterruptedError
from ..files import atomic_file, link_file, new_folder, write_text
from ..runtime import DeviceConfig
from ..swap import swap_on_disk, write_provenance
from ..tower import BASE_DIRECTORY, TOWER_DIRECTORY_PREFIX, convert_tower, relink_llava, update_json_file
from ..utils import (
    cpu_supports_fp16,
    find_package_directory,
    format_truncated_list,
    is_package_installed,
    open_repository,
    read_json_object,
    remove_unused_generation_settings,
    require_packages,
)
from .chat_template import IGNORE_INDEX
from .checkpoint_scan import scan_trainer_checkpoint
from .components import LlavaComponents, verify_tower
from .config import LORA_ALPHA, LORA_PROJECTOR_LEARNING_RATE, LORA_RANK, WARMUP_RATIO, RetrainConfig, TrainingHistory
from .conversations import Conversation
from .model_builder import load_tokenizer

_MAX_CHECKED_RECORDS = 2000
# Hidden, so that a swap does not copy it.
_LINKED_MODEL_DIRECTORY = ".initial_model"
# train.py casts the tower to fp16 even on a CPU, where older releases of torch cannot run it.
_FP32_TOWER_PROGRAM = (
    "from llava.model.multimodal_encoder.clip_encoder import CLIPVisionTower; from llava.train.train import train; "
    "forward = CLIPVisionTower.forward; CLIPVisionTower.forward = lambda self, images: forward(self.float(), images); "
    "train()"
)
_ZERO_3_CONFIG = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 3, "overlap_comm": True, "stage3_gather_16bit_weights_on_model_save": True},
}


def select_remote_gpu(device: str | None) -> torch.device:
    """Return the GPU of a printed command, without checking that this machine has it."""
    return torch.device(device if device and re.fullmatch(r"cuda:\d+", device) else "cuda")


def count_llava_gpus(device: str | None, gpus: int | None, device_config: DeviceConfig) -> int:
    """Return the number of processes of `train.py`, from `--device` and `--gpus`.

    Raises:
        ConfigError: If `train.py` cannot use the device, or `device` names one GPU and `gpus` is larger.
    """
    if device_config.device.type not in ("cpu", "cuda"):
        raise ConfigError(f"LLaVA's train.py runs on cpu or cuda, but --device is {device}.")
    if not device_config.is_gpu:
        return gpus or 1
    if ":" not in (device or ""):
        return gpus or torch.cuda.device_count()
    if gpus not in (None, 1):
        raise ConfigError(
            f"--device {device} is one GPU, but --gpus is {gpus}. Select several with CUDA_VISIBLE_DEVICES."
        )
    return 1


def check_llava_backend(
    components: LlavaComponents, records: list[Conversation], config: RetrainConfig, needs_deepspeed: bool
) -> None:
    """Raise if `train.py` cannot train on these inputs. Without the `llava` package, only the tower is checked."""
    if components.tower.weights.architecture.kind != "clip":
        raise IncompatibleTowerError(
            f"LLaVA's train.py takes only a CLIP tower, and {components.tower.name} is not one. "
            "Use --codebase transformers."
        )
    if not is_package_installed("llava"):
        return
    if needs_deepspeed:
        require_packages("On a GPU, and to save a LoRA or a projector, LLaVA's train.py", "deepspeed")
    _check_label_masking(components, records[:: len(records) // _MAX_CHECKED_RECORDS + 1], config.max_length)


def prepare_llava_command(
    components: LlavaComponents,
    records: list[Conversation],
    image_directory: Path,
    config: RetrainConfig,
    device_config: DeviceConfig,
    gpu_count: int,
    output_directory: Path,
) -> list[str]:
    """Write the inputs of `train.py` into `output_directory`, and return the command that runs it."""
    output_directory = Path(os.path.abspath(output_directory))
    model_directory, tower_directory = _export_initial_model(components, output_directory)
    model_directory = _link_with_valid_generation_config(model_directory, output_directory)
    scan_pretrained(open_repository(tower_directory))
    verify_tower(components.tower, tower_directory)
    write_provenance(output_directory, components.tower)
    for checkpoint_path in filter(Path.is_dir, output_directory.glob("checkpoint-*")):  # train.py resumes from these
        scan_trainer_checkpoint(checkpoint_path)
    if "mpt" in str(model_directory):
        raise ConfigError(
            f"LLaVA's train.py treats any path with `mpt` in it as an MPT model. Rename {model_directory}."
        )
    records_path = output_directory / "records.json"
    write_text(records_path, json.dumps([record.to_dict() for record in records]), replace=True)
    per_device_batch_size = config.batch_size // gpu_count
    micro_batch_size = max(
        size
        for size in range(1, min(per_device_batch_size, config.micro_batch_size) + 1)
        if per_device_batch_size % size == 0
    )
    arguments: dict[str, Any] = {
        "model_name_or_path": model_directory,
        "version": "v1",
        "data_path": records_path,
        "image_folder": os.path.abspath(image_directory),
        "vision_tower": tower_directory,
        "mm_projector_type": "mlp2x_gelu",
        "mm_vision_select_layer": -2,
        "mm_use_im_start_end": False,
        "mm_use_im_patch_token": False,
        "image_aspect_ratio": "pad",
        "group_by_modality_length": True,
        "lazy_preprocess": True,
        "model_max_length": config.max_length,
        "output_dir": output_directory,
        "num_train_epochs": config.epoch_count,
        "per_device_train_batch_size": micro_batch_size,
        "gradient_accumulation_steps": per_device_batch_size // micro_batch_size,
        "learning_rate": config.get_peak_learning_rate(components.has_new_projector),
        "weight_decay": 0.0,
        "warmup_ratio": WARMUP_RATIO,
        "lr_scheduler_type": "cosine",
        "gradient_checkpointing": config.uses_gradient_checkpointing(device_config.is_gpu),
        "save_steps": config.save_steps,
        "save_total_limit": 2,
        "logging_steps": 1,
        "seed": config.seed,
        "report_to": "none",
    }
    if components.projector_weights:
        arguments["pretrain_mm_mlp_adapter"] = output_directory / "first_projector.bin"
        _save_projector(components.projector_weights, arguments["pretrain_mm_mlp_adapter"])
    if config.tuning_mode == "lora":
        arguments.update(
            lora_enable=True, lora_r=LORA_RANK, lora_alpha=LORA_ALPHA, mm_projector_lr=LORA_PROJECTOR_LEARNING_RATE
        )
    elif config.tuning_mode == "projector":
        arguments["tune_mm_mlp_adapter"] = True
    if device_config.is_gpu:
        deepspeed_path = output_directory / "zero3.json"
        write_text(deepspeed_path, json.dumps(_ZERO_3_CONFIG, indent=2), replace=True)
        is_bf16 = device_config.dtype == torch.bfloat16
        arguments.update(deepspeed=deepspeed_path, bf16=is_bf16, tf32=is_bf16, dataloader_num_workers=4)
    else:
        arguments["use_cpu"] = True
    command = _build_launcher(device_config.device, gpu_count)
    for name, value in arguments.items():
        command += [f"--{name}", str(value)]
    return command


def run_llava_command(
    command: list[str], components: LlavaComponents, config: RetrainConfig, output_directory: Path
) -> tuple[TrainingHistory, str]:
    """Run `command` and verify its output. Returns the history, and the code that loads `output_directory`."""
    working_directory = _select_working_directory(output_directory)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=working_directory) as process:
        sys.stderr.writelines(process.stdout or ())
    if process.returncode:
        raise TrainingInterruptedError(
            f"LLaVA's train.py failed with exit status {process.returncode}; the same command resumes from its last "
            f"checkpoint. It ran: {shlex.join(command)}"
        )
    history = TrainingHistory.from_log_history(read_json_object(output_directory / "trainer_state.json")["log_history"])
    if not any(history.losses):
        raise AcceptanceError(f"LLaVA's train.py had a loss of 0 at every step, so {output_directory} is untrained.")
    model_base = None if config.tuning_mode == "all" else _get_model_base(components, output_directory)
    if config.tuning_mode == "lora":
        update_json_file(output_directory / "adapter_config.json", {"base_model_name_or_path": model_base})
    shutil.rmtree(output_directory / _LINKED_MODEL_DIRECTORY, ignore_errors=True)
    host = resolve_host(output_directory, None, model_base)
    checkpoint = host.adapter.open_checkpoint(host)
    verify_tower(components.tower, checkpoint.tower.weights)
    snippet_lines = checkpoint.format_load_snippet(output_directory).splitlines()
    return history, "\n".join(line for line in snippet_lines if "--vision_tower" not in line)


def _get_model_base(components: LlavaComponents, output_directory: Path) -> str:
    """Return the base model of a LoRA or a projector: its directory, or its hub id, which is portable."""
    if components.pretrained_llava:
        return os.path.abspath(output_directory / BASE_DIRECTORY)
    repository = components.repository
    return str(repository.root.absolute()) if os.path.exists(os.path.expanduser(repository.name)) else repository.name


def _link_with_valid_generation_config(model_directory: Path, output_directory: Path) -> Path:
    """Return `model_directory`, or links to its files with a generation config that `train.py` can save."""
    repository = open_repository(model_directory)
    # Without the former file, transformers reads the generation settings from the latter.
    config_file = "generation_config.json" if "generation_config.json" in repository.file_sizes else "config.json"
    settings = repository.read_json(config_file)
    valid_settings = remove_unused_generation_settings(settings)
    if valid_settings == settings:
        return model_directory
    if model_directory == output_directory / BASE_DIRECTORY:  # a copy that this run wrote
        write_text(model_directory / config_file, json.dumps(valid_settings, indent=2), replace=True)
        return model_directory
    linked_directory = output_directory / _LINKED_MODEL_DIRECTORY
    shutil.rmtree(linked_directory, ignore_errors=True)  # its links are stale if the model has moved
    with new_folder(linked_directory) as temp_path:
        for file in repository.file_sizes:
            if "/" not in file and file != config_file:
                link_file(model_directory / file, temp_path / file)
        (temp_path / config_file).write_text(json.dumps(valid_settings, indent=2), encoding="utf-8")
    return linked_directory


def _check_label_masking(components: LlavaComponents, records: list[Conversation], max_length: int) -> None:
    """Detect a tokenizer for which LLaVA miscounts tokens. It then masks entire records, with only a warning."""
    from llava import conversation
    from llava.train.train import preprocess_v1

    tokenizer = load_tokenizer(components, use_fast=False, model_max_length=max_length)
    tokenizer.pad_token = tokenizer.unk_token

    def is_masked(record: Conversation) -> bool:
        labels = preprocess_v1([record.to_dict()["conversations"]], tokenizer, bool(record.image))["labels"]
        return bool((labels == IGNORE_INDEX).all())

    previous_template = conversation.default_conversation
    conversation.default_conversation = conversation.conv_templates["v1"]
    try:
        with redirect_stdout(StringIO()):
            masked_indices = [record.record_index for record in records if is_masked(record)]
    finally:
        conversation.default_conversation = previous_template
    if len(masked_indices) > len(records) / 50:
        raise DataError(
            f"LLaVA's train.py would mask every label of {len(masked_indices):,} of {len(records):,} sampled records "
            f"(index {format_truncated_list(masked_indices)}). It miscounts the tokens of "
            f"{components.repository.name}: see `legacy` in that model's tokenizer_config.json."
        )


def _build_launcher(device: torch.device, gpu_count: int) -> list[str]:
    """Return the command up to the arguments of `train.py`. Without `llava`, it is for another environment."""
    has_llava_package = is_package_installed("llava")
    python = sys.executable if has_llava_package else "python"
    if device.type == "cpu":
        return [python, "-m", "llava.train.train"] if cpu_supports_fp16() else [python, "-c", _FP32_TOWER_PROGRAM]
    uses_flash_attention = is_package_installed("flash_attn") or not has_llava_package
    module = "llava.train.train_mem" if uses_flash_attention else "llava.train.train"
    command = [python, "-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={gpu_count}", "-m", module]
    if gpu_count == 1 and device.index:  # train.py takes the first visible GPU
        visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        gpu = visible_gpus[device.index] if device.index < len(visible_gpus) else device.index
        command = ["env", f"CUDA_VISIBLE_DEVICES={gpu}", *command]
    return command


def _select_working_directory(output_directory: Path) -> Path | None:
    """Return another directory for `python -m llava...` if something in the current one would shadow the package."""
    is_shadowed = Path("llava.py").exists() or Path("llava").is_dir()
    package_directory = find_package_directory("llava")
    if is_shadowed and package_directory and package_directory.resolve() != Path("llava").resolve():
        return output_directory
    return None


def _save_projector(weights: dict[str, Tensor], path: Path) -> None:
    llava_weights = {
        "model.mm_projector." + name.replace("linear_1", "0").replace("linear_2", "2"): tensor
        for name, tensor in weights.items()
    }
    with atomic_file(path, replace=True) as temp_path:
        save_tensors(temp_path, llava_weights, {}, pickled=True)


def _export_initial_model(components: LlavaComponents, output_directory: Path) -> tuple[Path, Path]:
    """Return the directories of the initial model and of the tower, which is directly under `output_directory`."""
    if components.pretrained_llava:
        return _export_swapped_llava(components, output_directory)
    repository = components.repository
    scan_pretrained(repository)
    if config_paths := sorted(output_directory.glob(f"{TOWER_DIRECTORY_PREFIX}*/config.json")):
        tower_directory = config_paths[0].parent
    else:
        tower_directory = output_directory / format_tower_directory_name("clip", secrets.token_hex(4))
        convert_tower(components.tower, "transformers", tower_directory)
    return repository.download_files(repository.list_auxiliary_files()).absolute(), tower_directory


def _export_swapped_llava(components: LlavaComponents, output_directory: Path) -> tuple[Path, Path]:
    """Swap the tower first: `train.py` loads the tower in the model's config, but records `--vision_tower`."""
    model_directory = output_directory / BASE_DIRECTORY
    if not model_directory.exists():
        swap_on_disk(components.repository.name, components.tower, model_directory, force=True, codebase="original")
    # The output directory may have moved since the last run.
    swapped_tower_directory = Path(relink_llava(model_directory)["mm_vision_tower"])
    scan_pretrained(open_repository(model_directory))
    scan_pretrained(open_repository(swapped_tower_directory))
    verify_tower(components.tower, swapped_tower_directory)
    tower_directory = output_directory / swapped_tower_directory.name
    if not tower_directory.exists():
        with new_folder(tower_directory) as temp_path:
            shutil.copytree(swapped_tower_directory, temp_path, dirs_exist_ok=True)
    return model_directory, tower_directory
