"""Reads the components of a base model that the caller has loaded. The model itself is not changed."""

from __future__ import annotations

from copy import deepcopy
from typing import Any

import torch
from torch import nn

from ..adapters import LoadedRepository, check_model_input, check_processor_components, find_host, open_runner
from ..base_model import MODEL_TYPES, BaseModelComponents, add_parent_model, build_clip_components
from ..checkpoint import LazyStateDict
from ..errors import ConfigError
from ..swap import read_current_tower
from ..tower import PreprocessingConfig, find_tower
from ..utils import PathLike


def wrap_base_model(
    model: nn.Module, processor: Any, *, lender: PathLike | None = None, with_text: bool = True
) -> BaseModelComponents:
    """Return what `load_base_model` does for a loaded model, with CPU copies of its current weights.

    Args:
        model: A host, or a CLIP or SigLIP of transformers.
        processor: As for `open_runner`.
        lender: As for `load_base_model`.
        with_text: Whether to load a host's parent model.

    Raises:
        ConfigError: If `model` is not supported, its tower has low-rank updates, or `processor` is missing.
        IncompatibleTowerError: If its tower is sharded, offloaded or quantized, or does not match `lender`.
    """
    check_model_input(model, processor)
    repository = LoadedRepository(model, processor)
    if repository.read_json("config.json").get("model_type") in MODEL_TYPES:
        return _wrap_clip(model, processor, repository)
    host, adapter = find_host(model)
    if any(".lora_" in name for name, _ in adapter.find_tower(host).named_parameters()):
        raise ConfigError(
            f"The tower of this {type(host).__name__} has low-rank updates of peft, which training and tower "
            "benchmarks would omit. Merge them with merge_and_unload()."
        )
    repository = LoadedRepository(host, processor)
    tower = read_current_tower(model)
    resize_mode = adapter.resize_mode
    if adapter.runner is not None:
        with open_runner(model, processor) as runner:
            resize_mode = runner.resize_mode
    architecture = tower.weights.architecture
    base = BaseModelComponents(
        name=tower.name,
        architecture=architecture,
        numerics=tower.numerics,
        preprocessing=PreprocessingConfig.from_transformers(repository, architecture, resize_mode),
        weights={name: tensor.clone() for name, tensor in tower.weights.items()},
        text_encoder=None,
        host=tower,
    )
    return add_parent_model(base, lender) if with_text else base


def _wrap_clip(model: Any, processor: Any, repository: LoadedRepository) -> BaseModelComponents:
    check_processor_components(model, processor)
    tensors = {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items() if _is_visual(name)}
    weights = find_tower(LazyStateDict.from_tensors(repository.name, tensors))
    text_model = deepcopy(model, {id(model.vision_model): None}).to("cpu", torch.float32)
    tokenizer = deepcopy(processor.tokenizer)
    tokenizer.padding_side = "right"  # the text encoder receives no attention mask
    return build_clip_components(repository, text_model, tokenizer, weights)


def _is_visual(name: str) -> bool:
    return name.startswith(("vision_model.", "visual_projection."))
