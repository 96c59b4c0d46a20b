"""Swaps the tower of a loaded model, in place and reversibly."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..adapters import HostTowerState, TensorUpdates, find_host, get_config_dict
from ..checkpoint import LazyStateDict
from ..errors import ConfigError, IncompatibleTowerError
from ..tower import (
    RECORD_KEY,
    TowerCheckpoint,
    TowerInput,
    TowerWeights,
    find_tower,
    match_tensor_names,
    open_tower,
    strip_wrapper_segments,
)
from ..utils import is_dtensor
from .compatibility import check_accepted
from .host_provenance import encode_config_record, encode_swap_record
from .operation import SwapOperation, SwapReport
from .tiling import infer_loaded_tiling, list_tiling_notes

Model = TypeVar("Model")
_STATE_ATTRIBUTE = "_eagle_swap"
_SHARDING_REMEDY = "Swap before the model is sharded, or swap on disk with the eagle-swap command and load the result."
_PEFT_COPY_SEGMENT = re.compile(r"(?:^|\.)(original_module|modules_to_save)\.")


def patch(model: Model, tower: TowerInput, *, blend: float = 1.0, force: bool = False) -> Model:
    """Swap `tower` into `model`, in place. If this raises, the model is unchanged.

    Args:
        model: A loaded host, which may be wrapped by peft, `torch.compile` or `DistributedDataParallel`.
        tower: A file, a directory or a hub id; or a module or a state dict that contains one tower, such as a vision
            model, a CLIP or another host. Its values are copied.
        blend: The fraction of `tower` in the new weights, from 0 to 1. The remainder is the model's original tower,
            also in a second swap.
        force: Whether to skip the lineage checks, and accept a tower that `train` rejected.

    Returns:
        `model`.

    Raises:
        ConfigError: If `model` is not a supported host, or `blend` is out of range.
        DataError: If `tower` cannot be read.
        IncompatibleTowerError: If `tower` cannot be used with `model`, or the model's tower is sharded, offloaded or
            quantized.
    """
    return _patch_family(None, model, tower, blend, force)


def patch_llava(model: Model, tower: TowerInput, *, blend: float = 1.0, force: bool = False) -> Model:
    """Call `patch`, but raise `ConfigError` unless `model` is a LLaVA of the llava package or of transformers."""
    return _patch_family("llava", model, tower, blend, force)


def patch_blip2(model: Model, tower: TowerInput, *, blend: float = 1.0, force: bool = False) -> Model:
    """Call `patch`, but raise `ConfigError` unless `model` is a BLIP-2 of LAVIS or of transformers."""
    return _patch_family("blip2", model, tower, blend, force)


def patch_instructblip(model: Model, tower: TowerInput, *, blend: float = 1.0, force: bool = False) -> Model:
    """Call `patch`, but raise `ConfigError` unless `model` is an InstructBLIP of LAVIS or of transformers."""
    return _patch_family("instructblip", model, tower, blend, force)


def patch_minigpt4(model: Model, tower: TowerInput, *, blend: float = 1.0, force: bool = False) -> Model:
    """Call `patch`, but raise `ConfigError` unless `model` is a MiniGPT-4."""
    return _patch_family("minigpt4", model, tower, blend, force)


def unpatch(model: Model) -> Model:
    """Restore the original tower of `model`, bit for bit, and return the model.

    Raises:
        ConfigError: If `model` is not patched.
    """
    loaded_host = LoadedHost(model)
    if loaded_host.state is None:
        raise ConfigError("This model has not been patched, so there is nothing to undo.")
    _PatchRollback(loaded_host.model, None, loaded_host.state.original_settings).restore_model()
    return model


@contextmanager
def swapped(model: Model, tower: TowerInput, *, blend: float = 1.0, force: bool = False) -> Iterator[Model]:
    """Apply `patch` inside a `with` block, and restore the previous weights on exit, also after an exception.

    The arguments and errors are those of `patch`.
    """
    rollback = LoadedHost(model).swap_tower(open_tower(tower), blend, force)
    try:
        yield model
    finally:
        rollback.restore_model()


def last_swap(model: object) -> SwapReport | None:
    """Return the report of the swap that is in effect, or None if `model` is not patched."""
    state = LoadedHost(model).state
    return state.report if state else None


@dataclass
class _PatchState:
    """An attribute of a patched tower's module, so that it survives `deepcopy` and casts.

    Attributes:
        original_settings: The host's tower reference and provenance record before the first swap.
        original_tensors: CPU copies of the original values of the parameters that any swap overwrote.
        report: The report of the latest swap.
    """

    original_settings: dict[str, Any]
    original_tensors: dict[str, Tensor] = field(default_factory=dict)
    report: SwapReport | None = None


class LoadedHost:
    """Reads and writes the tower of a loaded model.

    Args:
        model: A host, or a wrapper of one.

    Attributes:
        model: The unwrapped host.
        module: The tower's module.
        parameters: The tower's parameters and saved float buffers, by their names without wrapper segments.
        state: None unless the model is patched.
    """

    def __init__(self, model: object) -> None:
        self.model, self.adapter = find_host(model)
        self.module = self.adapter.find_tower(self.model)
        self.parameters = _get_tower_tensors(self.module)
        self.state: _PatchState | None = vars(self.module).get(_STATE_ATTRIBUTE)

    def check_writable(self) -> None:
        """Raise `IncompatibleTowerError` unless an in-place write to the parameters is certain to take effect."""
        for name, parameter in self.parameters.items():
            if hasattr(parameter, "ds_id") or is_dtensor(parameter):
                raise IncompatibleTowerError(f"The tower is sharded (ZeRO-3 or FSDP). {_SHARDING_REMEDY}")
            if parameter.is_meta:
                raise IncompatibleTowerError(
                    f"The tower is offloaded ({name} is on the meta device), so a swap would do nothing. Keep "
                    f"{self.adapter.tower} on one device in your device_map, or swap on disk with the command."
                )
            if not _is_unquantized(parameter):
                raise IncompatibleTowerError(
                    f"The tower is quantized ({name}). Exclude {self.adapter.tower} from the quantization "
                    "(llm_int8_skip_modules), or swap on disk with the eagle-swap command and quantize the result."
                )
        if any(vars(module).get("_is_fsdp_managed_module") for module in self.module.modules()):
            raise IncompatibleTowerError(f"The tower is sharded (FSDP). {_SHARDING_REMEDY}")

    def get_original_tower(self) -> HostTowerState:
        """Return the tower as it was before any `patch`, after `check_writable`."""
        self.check_writable()
        config = get_config_dict(self.model)
        location = str(config.get("_name_or_path") or "")
        host_name = location or type(self.model).__name__
        original_tensors = self.state.original_tensors if self.state else {}
        current_tensors = LazyStateDict.from_tensors(host_name, self.parameters)

        def read_original(name: str) -> Tensor:
            if name in original_tensors:
                return original_tensors[name].to(current_tensors.dtypes[name])
            return current_tensors.read(name)

        weights = find_tower(replace(current_tensors, read=read_original))
        connectors = (tensor for name, tensor in self.parameters.items() if not weights.owns_tensor(name))
        tower_parameter_ids = set(map(id, self.module.parameters())) - set(map(id, connectors))
        non_tower_parameters = {
            name: parameter
            for name, parameter in _get_active_parameters(self.model).items()
            if id(parameter) not in tower_parameter_ids and _is_readable(parameter)
        }
        return HostTowerState(
            name=host_name,
            adapter=self.adapter,
            weights=weights,
            numerics=self.adapter.get_numerics(self.model, weights.architecture.kind),
            active_block_count=self.adapter.count_active_layers(config, weights.architecture.block_count),
            non_tower_tensors=LazyStateDict.from_tensors(host_name, non_tower_parameters),
            directory=Path(location) if location and os.path.isdir(location) else None,
            location=location or None,
        )

    def map_parameter_names(self, stored_weights: TowerWeights) -> dict[tuple[str, ...], tuple[str, ...]]:
        """Return the keys of `parameters` by the canonical names of `stored_weights`, the tower that was loaded."""
        weights = self.get_original_tower().weights
        weights = weights.rename_tensors(match_tensor_names(weights, stored_weights))
        return {mapping.canonical_names: mapping.external_names for mapping in weights.mappings}

    def swap_tower(self, tower: TowerCheckpoint, blend: float, force: bool) -> _PatchRollback:
        """Check, write and verify a swap, and roll it back on any exception. Return the rollback of this swap."""
        check_accepted(tower, force)
        swap = SwapOperation(tower, self.get_original_tower(), blend, force)
        if blend > 0:
            tiling = infer_loaded_tiling(get_config_dict(self.model), swap.host.directory)
            swap.notes += list_tiling_notes(tower.provenance, tiling, in_memory=True)
        settings = {**self.adapter.get_tower_reference(self.model), RECORD_KEY: self.get_config_record()}
        rollback = _PatchRollback(self.model, self.state, settings)
        previous_state = self.state or _PatchState(settings)
        try:
            self._write_swap(swap, previous_state, rollback.backup_tensors)
            self._store_provenance(swap, previous_state)
        except BaseException:
            rollback.restore_model()
            raise
        report = swap.build_report()
        original_tensors = {**rollback.backup_tensors, **previous_state.original_tensors}
        self.set_state(_PatchState(previous_state.original_settings, original_tensors, report))
        report.log_report()
        return rollback

    def write_tensors(self, updates: TensorUpdates, backup_tensors: dict[str, Tensor] | None = None) -> None:
        """Copy `updates` into the parameters, which keep their dtype and device, and allocate no device memory.

        Args:
            updates: Pairs of parameter name and new value.
            backup_tensors: If given, receives a CPU copy of each parameter before it is overwritten.
        """
        with torch.inference_mode():
            for name, tensor in updates:
                parameter = self.parameters[name]
                if backup_tensors is not None:
                    backup_tensors[name] = parameter.detach().to("cpu", copy=True)
                parameter.copy_(tensor.to(parameter.dtype).contiguous())
        torch.clear_autocast_cache()

    def get_config_record(self) -> str | None:
        """Return the provenance record in the host's transformers config, if it has one."""
        return get_config_dict(self.model).get(RECORD_KEY)

    def set_config_record(self, record: str | None) -> None:
        """Store `record` in the host's transformers config, or remove the stored one. LAVIS hosts have no config."""
        if get_config_dict(self.model):
            _set_or_remove_attribute(self.model.config, RECORD_KEY, record)

    def set_state(self, state: _PatchState | None) -> None:
        self.state = state
        _set_or_remove_attribute(self.module, _STATE_ATTRIBUTE, state)

    def _write_swap(self, swap: SwapOperation, previous_state: _PatchState, backup_tensors: dict[str, Tensor]) -> None:
        """Write the updates of `swap`, reset what only an earlier swap changed, and read the tower back."""
        updated_names = set()
        for name, tensor in swap.iter_updates():
            self.write_tensors([(name, tensor)], backup_tensors)
            updated_names.add(name)
        original_tensors = previous_state.original_tensors
        resets = [(name, tensor) for name, tensor in original_tensors.items() if name not in updated_names]
        self.write_tensors(resets, backup_tensors)
        written_parameters = _get_tower_tensors(self.adapter.find_tower(self.model))
        swap.verify_applied(find_tower(LazyStateDict.from_tensors(swap.host.name, written_parameters)))
        self.adapter.persist_tower(self.model)

    def _store_provenance(self, swap: SwapOperation, previous_state: _PatchState) -> None:
        """Attach the provenance record to the host, so that saving the host keeps it."""
        if self.adapter.codebase != "transformers":
            record = encode_swap_record(swap.tower, swap.blend, swap.swapped_fingerprint) if swap.blend else None
            self.adapter.attach_record(self.model, record)
        elif swap.blend:
            self.set_config_record(encode_config_record(swap.tower, swap.blend, swap.swapped_fingerprint))
        else:
            self.set_config_record(previous_state.original_settings[RECORD_KEY])


@dataclass
class _PatchRollback:
    """Restores a model to what it was before one swap.

    Attributes:
        model: The unwrapped host.
        state: Its patch state before the swap.
        settings: Its tower reference and provenance record before the swap.
        backup_tensors: The previous values of the parameters that the swap overwrote.
    """

    model: object
    state: _PatchState | None
    settings: dict[str, Any]
    backup_tensors: dict[str, Tensor] = field(default_factory=dict)

    def restore_model(self) -> None:
        loaded_host = LoadedHost(self.model)  # the model may have been cast, moved or patched again since
        loaded_host.check_writable()
        previously_patched = self.state.original_tensors if self.state else {}
        currently_patched = loaded_host.state.original_tensors if loaded_host.state else {}
        tensors = {name: tensor for name, tensor in currently_patched.items() if name not in previously_patched}
        tensors.update(self.backup_tensors)
        loaded_host.write_tensors(reversed(tensors.items()))  # parameters that share storage get their oldest value
        loaded_host.adapter.restore_tower_reference(loaded_host.model, self.settings)
        loaded_host.set_config_record(self.settings[RECORD_KEY])
        loaded_host.set_state(self.state)


def _patch_family(family: str | None, model: Model, tower: TowerInput, blend: float, force: bool) -> Model:
    loaded_host = LoadedHost(model)
    if family not in (None, loaded_host.adapter.family):
        raise ConfigError(
            f"patch_{family} was given a {loaded_host.adapter.family} model. Use patch(), which accepts every family."
        )
    loaded_host.swap_tower(open_tower(tower), blend, force)
    return model


def _get_tower_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the active parameters, and the floating-point buffers that a checkpoint of `module` contains."""
    tensors = _get_active_parameters(module)
    for module_name, child in module.named_modules():
        for name, buffer in child.named_buffers(recurse=False):
            if buffer.is_floating_point() and name not in child._non_persistent_buffers_set:
                tensors[strip_wrapper_segments(f"{module_name}.{name}".lstrip("."))] = buffer
    return tensors


def _get_active_parameters(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters by the names that they had before peft, torch.compile or checkpointing wrapped them.

    LoRA matrices are omitted. Of a module in peft's `modules_to_save`, only the copy that runs is returned.
    """
    active_prefixes = {
        name: f"{name}.modules_to_save.{adapter_name}.".lstrip(".")
        for name, wrapper in module.named_modules()
        if (adapter_name := _get_active_copy_name(wrapper))
    }
    parameters: dict[str, Tensor] = {}
    for name, parameter in module.named_parameters():
        match = _PEFT_COPY_SEGMENT.search(name)
        if match is None:
            is_active = True
        elif (wrapper_name := name[: match.start()]) in active_prefixes:
            is_active = name.startswith(active_prefixes[wrapper_name])
        else:
            is_active = match[1] == "original_module"
        if is_active and ".lora_" not in name:
            parameters[strip_wrapper_segments(name)] = parameter
    return parameters


def _get_active_copy_name(wrapper: Any) -> str | None:
    """Return the adapter whose copy a `ModulesToSaveWrapper` of peft runs, or None for any other module."""
    copies: Any = dict(wrapper.named_children()).get("modules_to_save")
    if copies is None or getattr(wrapper, "disable_adapters", False):
        return None
    names = getattr(wrapper, "active_adapters", None) or [wrapper.active_adapter]
    return names[0] if isinstance(names[0], str) and names[0] in copies else None


def _set_or_remove_attribute(target: object, name: str, value: object) -> None:
    """Set an instance attribute without calling `__setattr__`, or remove it if `value` is None."""
    vars(target).pop(name, None)
    if value is not None:
        vars(target)[name] = value


def _is_unquantized(parameter: Tensor) -> bool:
    return type(parameter) in (nn.Parameter, Tensor) and parameter.is_floating_point() and parameter.element_size() > 1


def _is_readable(parameter: Tensor) -> bool:
    return _is_unquantized(parameter) and not parameter.is_meta and parameter.numel() > 0
