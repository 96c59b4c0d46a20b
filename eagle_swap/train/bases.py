"""Loads `--base`: one base model or several hosts of one tower, each by name or as a model that is already loaded."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Union

import torch
from torch import nn

from ..adapters import (
    HostTowerState,
    ModelRunner,
    UnsupportedModelError,
    find_host,
    get_config_dict,
    open_runner,
    resolve_host,
)
from ..base_model import BaseModelComponents, load_base_model
from ..errors import ConfigError
from ..evaluate import wrap_base_model
from ..runtime import DeviceConfig, DistributedContext, OffloadPool, get_weight_capacity
from ..swap import (
    HostTiling,
    LoadedHost,
    detect_tiling,
    read_current_tower,
    read_host_provenance,
    read_loaded_provenance,
)
from ..tower import Provenance
from ..utils import PathLike, is_dtensor, logger
from .host_loading import load_training_runner
from .multi_host import HostGroup, TrainingHost
from .shared_tower import check_shared_tower, find_most_precise_host

BaseInput = Union[PathLike, nn.Module]
_FEATURE_LAYER_KEYS = ("vision_feature_layer", "vision_feature_layers")


class BaseSpec(NamedTuple):
    """One value of `base`: a name, or a loaded model with its processor."""

    model: BaseInput
    processor: Any = None


class LoadedBases(NamedTuple):
    """The result of `BaseLoader.open_bases`.

    Attributes:
        base: The tower to train.
        runner: Its host, if that supports inference.
        provenance: The provenance of that tower, if it was itself fine-tuned.
        host_group: All hosts, starting with that of `runner`, if there are several.
    """

    base: BaseModelComponents
    runner: ModelRunner | None
    provenance: Provenance | None
    host_group: HostGroup | None = None


def list_base_specs(base: BaseInput | Sequence[BaseInput], processor: Any) -> list[BaseSpec]:
    """Pair the `base` and `processor` of `train`.

    Raises:
        ConfigError: If `base` is empty or has an invalid type, or `processor` does not correspond to it.
    """
    if isinstance(base, (list, tuple)):
        processors = [None] * len(base) if processor is None else processor
        if not isinstance(processors, (list, tuple)) or len(processors) != len(base):
            raise ConfigError(
                f"`base` is a list of {len(base)}, so `processor` must be a list of {len(base)}, with None for a name."
            )
        specs = list(map(BaseSpec, base, processors))
    else:
        specs = [BaseSpec(base, processor)]  # type: ignore[arg-type]
    if not specs:
        raise ConfigError("`base` is an empty list. Pass at least one model.")
    for spec in specs:
        if not isinstance(spec.model, (str, os.PathLike, nn.Module)):
            raise ConfigError(f"`base` must be a name, a path or a loaded model, but is a {type(spec.model).__name__}.")
        if not isinstance(spec.model, nn.Module) and spec.processor is not None:
            raise ConfigError(f"`processor` is for a loaded model, but `base` is the name {spec.model}. Omit it.")
    return specs


def select_device(specs: Sequence[BaseSpec], device: str | None) -> str | None:
    """Return `device`, or that of the loaded models in `specs`. Raises `ConfigError` if these are not all the same."""
    for spec in specs:
        if isinstance(spec.model, nn.Module):
            model_device = next(spec.model.parameters(), torch.empty(0)).device
            if device is not None and DeviceConfig.from_options(device, low_memory=True).device != model_device:
                raise ConfigError(
                    f"The run's device is {device}, but the loaded {type(spec.model).__name__} is on {model_device}, "
                    "and `train` does not move it. Move the model, or omit `device`."
                )
            device = str(model_device)
    return device


@dataclass(frozen=True)
class BaseLoader:
    """The options with which the bases are loaded. Those without a description are as for `train`.

    Attributes:
        with_text: As for `load_base_model`.
        trains_without_host: Whether the recipe trains on untiled images and never prompts the host. A host that always
            tiles, or reads several blocks, cannot validate such a run, and is treated as one that cannot be prompted.
        offload_directory: Receives the temporary files of hosts that do not fit in memory.
    """

    device_config: DeviceConfig
    distributed_context: DistributedContext
    offload_directory: Path
    with_text: bool | None
    trains_without_host: bool
    lender: PathLike | None
    codebase: str | None
    bits: int | None
    shard_host: bool | None

    @contextmanager
    def open_bases(self, specs: Sequence[BaseSpec]) -> Iterator[LoadedBases]:
        """Load `specs`. On exit, each model that was passed loaded is in its previous state.

        Raises:
            ConfigError: If a base is not supported, or one of several cannot be prompted or is repeated.
            IncompatibleTowerError: If several hosts do not share a tower.
        """
        if (self.bits or self.shard_host) and any(isinstance(spec.model, nn.Module) for spec in specs):
            option = "bits" if self.bits else "shard_host"
            raise ConfigError(f"`{option}` applies while a host is loaded, but `base` is loaded already. Omit it.")
        with ExitStack() as stack:
            if len(specs) > 1:
                yield self._open_host_group(specs, stack)
            else:
                base = self._load_base(specs[0], is_first=True)
                yield LoadedBases(base, self._open_runner(specs[0], base, stack), _read_provenance(specs[0], base))

    def _open_host_group(self, specs: Sequence[BaseSpec], stack: ExitStack) -> LoadedBases:
        _check_distinct(specs)
        logger.info(f"Checking that the {len(specs)} hosts share a tower")
        towers = [self._open_tower(spec) for spec in specs]
        check_shared_tower(towers)
        first_index = find_most_precise_host(towers)
        device_config = self.device_config
        capacity_bytes = 0 if device_config.low_memory else get_weight_capacity(device_config.device)
        pool = OffloadPool(device_config.device, capacity_bytes, self.offload_directory)
        hosts: list[TrainingHost] = []
        provenance = None
        for index in sorted(range(len(specs)), key=lambda index: index != first_index):
            spec, tower = specs[index], towers[index]
            base = self._load_base(spec, is_first=not hosts)
            provenance = provenance or _read_provenance(spec, base)
            if hosts:
                shared = hosts[0].base
                base = replace(
                    base, architecture=shared.architecture, weights=shared.weights, text_encoder=shared.text_encoder
                )
            if not isinstance(spec.model, nn.Module):
                pool.reserve(self._estimate_bytes(tower))
            runner = self._open_runner(spec, base, stack)
            assert runner is not None
            pool.add_group(_list_offloadable_parameters(spec, runner, keep_tower=not hosts))
            hosts.append(TrainingHost(_create_label(tower.name, [host.label for host in hosts]), base, runner))
        pool.fit_capacity()
        return LoadedBases(hosts[0].base, hosts[0].runner, provenance, HostGroup(hosts, pool))

    def _open_tower(self, spec: BaseSpec) -> HostTowerState:
        """Index the tower of one of several hosts. No tensor is read."""
        name = _get_name(spec)
        message = (
            f"With several values of --base, each must be a host that can be prompted in this environment, and {name} "
            "is not. Train on it alone."
        )
        try:
            if isinstance(spec.model, nn.Module):
                if find_host(spec.model)[1].runner is None:
                    raise ConfigError(message)
                return read_current_tower(spec.model)
            reference = resolve_host(spec.model, self.codebase)
        except UnsupportedModelError as error:
            raise ConfigError(f"{message} {error}") from error
        if not reference.supports_inference:
            raise ConfigError(message)
        return reference.adapter.open_checkpoint(reference).tower

    def _load_base(self, spec: BaseSpec, *, is_first: bool) -> BaseModelComponents:
        """Load the tower, and for the first base also the parent model if `with_text` asks for it."""
        lender = self.lender if is_first else None
        with_text = (True if lender else self.with_text) if is_first else False
        if isinstance(spec.model, nn.Module):
            if with_text is None:
                with_text = not _can_prompt(spec.model)
            return wrap_base_model(spec.model, spec.processor, lender=lender, with_text=with_text)
        logger.info(f"Loading {spec.model}")
        return load_base_model(spec.model, lender=lender, with_text=with_text, codebase=self.codebase)

    def _open_runner(self, spec: BaseSpec, base: BaseModelComponents, stack: ExitStack) -> ModelRunner | None:
        """Return the host of `base`, or None if it has none that supports inference."""
        if isinstance(spec.model, nn.Module):
            if not _can_prompt(spec.model) or self._is_skipped(get_config_dict(find_host(spec.model)[0])):
                return None
            runner = stack.enter_context(open_runner(spec.model, spec.processor))
            stack.enter_context(_cast_from_fp16(runner.model, self.device_config.dtype))
            return runner
        reference = base.host_reference
        config = reference.repository.read_json("config.json") if reference and reference.repository else {}
        if reference and reference.supports_inference and not self._is_skipped(config):
            return load_training_runner(
                reference,
                self.device_config,
                self.distributed_context,
                bits=self.bits,
                shard_host=self.shard_host,
            )
        if self.bits:
            raise ConfigError(
                f"--bits {self.bits} quantizes the language model of a host that supports inference, and {base.name} "
                "is not such a host. Omit --bits."
            )
        return None

    def _is_skipped(self, config: Mapping[str, Any]) -> bool:
        reads_several_blocks = any(isinstance(config.get(key), list) for key in _FEATURE_LAYER_KEYS)
        return self.trains_without_host and (reads_several_blocks or detect_tiling(config, {}) is HostTiling.ALWAYS)

    def _estimate_bytes(self, tower: HostTowerState) -> int:
        """Return the size of the loaded host. The original codebases list only some of their tensors."""
        dtype_bits = torch.finfo(self.device_config.dtype).bits
        tower_count, other_count = (
            sum(map(math.prod, shapes.values())) for shapes in (tower.weights.shapes, tower.non_tower_tensors.shapes)
        )
        return (tower_count * dtype_bits + other_count * (self.bits or dtype_bits)) // 8


def _get_name(spec: BaseSpec) -> str:
    return f"the loaded {type(spec.model).__name__}" if isinstance(spec.model, nn.Module) else os.fspath(spec.model)


def _can_prompt(model: nn.Module) -> bool:
    try:
        return find_host(model)[1].runner is not None
    except UnsupportedModelError:
        return False


def _check_distinct(specs: Sequence[BaseSpec]) -> None:
    keys = [spec.model if isinstance(spec.model, nn.Module) else os.path.realpath(spec.model) for spec in specs]
    for index, spec in enumerate(specs):
        if keys[index] in keys[:index]:
            raise ConfigError(f"--base names {_get_name(spec)} twice. Pass each host once.")


def _create_label(name: str, existing_labels: Sequence[str]) -> str:
    """Return `name` without directories, numbered if another host has the same."""
    label = base_name = Path(name).name
    number = 1
    while label in existing_labels:
        number += 1
        label = f"{base_name} ({number})"
    return label


def _read_provenance(spec: BaseSpec, base: BaseModelComponents) -> Provenance | None:
    return read_loaded_provenance(spec.model) if isinstance(spec.model, nn.Module) else read_host_provenance(base.name)


def _list_offloadable_parameters(spec: BaseSpec, runner: ModelRunner, *, keep_tower: bool) -> list[nn.Parameter]:
    """Return none of a caller's model or of a sharded one. The encoder may run the tower of the first host."""
    parameters = list(runner.model.parameters())
    if isinstance(spec.model, nn.Module) or any(map(is_dtensor, parameters)):
        return []
    # The embedding determines `runner.device`, to which `encode_images` moves the pixels.
    kept_modules = [LoadedHost(runner.model).module, runner.language_model.get_input_embeddings()] if keep_tower else []
    kept_parameters = {parameter for module in kept_modules for parameter in module.parameters()}
    return [parameter for parameter in parameters if parameter not in kept_parameters]


@contextmanager
def _cast_from_fp16(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Compute with `dtype` copies of the fp16 parameters, in which gradients would underflow. Restore them exactly."""
    originals: dict[nn.Parameter, torch.Tensor] = {}
    try:
        for parameter in model.parameters():
            if parameter.dtype == torch.float16:
                originals[parameter] = parameter.data.cpu()
                parameter.data = parameter.data.to(dtype)
        yield
    finally:
        for parameter, original in originals.items():
            parameter.data = original.to(parameter.device)
