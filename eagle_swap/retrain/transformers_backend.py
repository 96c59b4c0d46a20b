"""Retraining with transformers, into a directory that `from_pretrained` loads without eagle-swap."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

import torch
import transformers

from ..adapters import resolve_host
from ..errors import ConfigError, OutputError
from ..files import new_folder
from ..runtime import DeviceConfig, DistributedContext, is_out_of_memory_error
from ..swap import write_provenance
from ..utils import remove_unused_generation_settings, suppress_transformers_logging
from .chat_template import ConversationTokenizer
from .checkpointing import find_latest_checkpoint, open_checkpoint
from .components import LlavaComponents, verify_tower
from .config import RetrainConfig, TrainingHistory
from .conversations import Conversation
from .model_builder import build_model, build_processor
from .model_preparation import get_trainable_parameters, prepare_for_training, select_trainable
from .packing import PackedMicroBatchDataset
from .sharding import init_offload_group
from .stored_parameters import WEIGHT_KEY
from .trainer import LlavaTrainer


def retrain_with_transformers(
    components: LlavaComponents,
    records: list[Conversation],
    tokenizer: ConversationTokenizer,
    image_directory: Path,
    config: RetrainConfig,
    device_config: DeviceConfig,
    distributed_context: DistributedContext,
    checkpoint_directory: Path,
    output_directory: Path,
) -> tuple[TrainingHistory, str]:
    """Train and export the model, then remove `checkpoint_directory`.

    Returns:
        The history, and the code that loads `output_directory`.
    """
    processor = build_processor(components, tokenizer)
    # Trainable parameters need fp32 master weights. A frozen language model can stay in the compute dtype.
    dtype = torch.float32 if config.tuning_mode == "all" else device_config.dtype
    model = build_model(components, processor, dtype, config.seed)
    verify_tower(components.tower, model.model.vision_tower)
    model = prepare_for_training(model, config, config.uses_gradient_checkpointing(device_config.is_gpu))
    world_size = distributed_context.world_size
    dataset = PackedMicroBatchDataset(records, config, world_size, tokenizer, image_directory, processor)
    learning_rate = config.get_peak_learning_rate(components.has_new_projector)
    try:
        with suppress_transformers_logging(), init_offload_group(device_config):
            history = LlavaTrainer(
                model, dataset, config, learning_rate, device_config, distributed_context, checkpoint_directory
            ).train_or_resume()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory_error(error):
            raise
        raise ConfigError(
            f"The device's memory is full with --per-pass {config.micro_batch_size}. Lower it, use --tune lora, or "
            "shard the model over several GPUs with `accelerate launch --use_fsdp`."
        ) from error
    except OutputError as error:
        raise OutputError(f"{error} The same command resumes the run from {checkpoint_directory}.") from error
    del model
    distributed_context.run_on_main_process(
        lambda: _export_model(components, processor, config, device_config, checkpoint_directory, output_directory)
    )
    host = resolve_host(output_directory)
    return history, host.adapter.open_checkpoint(host).format_load_snippet(output_directory)


def _export_model(
    components: LlavaComponents,
    processor: Any,
    config: RetrainConfig,
    device_config: DeviceConfig,
    checkpoint_directory: Path,
    output_directory: Path,
) -> None:
    # Half-precision training is exported in fp16, as LLaVA is: it preserves more of a tower's fine-tuning than bf16.
    dtype = torch.float16 if device_config.is_gpu and device_config.dtype != torch.float32 else torch.float32
    # The frozen weights are loaded again, since training may have cast them.
    model = select_trainable(build_model(components, processor, dtype, config.seed), config)
    parameters = get_trainable_parameters(model)
    checkpoint_path = find_latest_checkpoint(checkpoint_directory)
    assert checkpoint_path is not None
    checkpoint = open_checkpoint(checkpoint_path, parameters)
    for name, parameter in parameters.items():
        parameter.detach().copy_(checkpoint.read_parameter(name, parameter.shape)[WEIGHT_KEY])
    if config.tuning_mode == "lora":
        model = model.merge_and_unload()
    model.config.text_config.use_cache = True
    generation_settings = remove_unused_generation_settings(model.generation_config.to_diff_dict())
    model.generation_config = transformers.GenerationConfig.from_dict(generation_settings)
    with new_folder(output_directory) as temp_path, suppress_transformers_logging():
        model.save_pretrained(temp_path)
        processor.save_pretrained(temp_path)
        write_provenance(temp_path, components.tower)
        verify_tower(components.tower, temp_path)
    shutil.rmtree(checkpoint_directory)
