"""Presents a module or a state dict as a checkpoint, so that it is opened like a file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..checkpoint import CheckpointReader, LazyStateDict, TensorLocation
from ..errors import IncompatibleTowerError
from ..utils import InMemoryRepository, is_dtensor
from .provenance_records import RECORD_KEY

# What `safetensors.torch.load_file` returns for a tower file, beside the tower. It does not return the header.
_SAMPLE_PREFIXES = ("parent_sample.", "omitted_checksum.")


class LoadedCheckpoint(CheckpointReader):
    """The tensors of a module, or of a state dict that may be nested. They are not copied.

    The repository's config is that of the module's vision model in transformers, with any provenance record.
    """

    def __init__(self, source: nn.Module | Mapping[str, Any]) -> None:
        is_module = isinstance(source, nn.Module)
        name = f"the given {type(source).__name__ if is_module else 'state dict'}"
        config = _read_config(source) if isinstance(source, nn.Module) else {}
        super().__init__(InMemoryRepository(name, Path(name), {"config.json": config}), [])
        entries = dict(_iter_flat_entries(source.state_dict() if isinstance(source, nn.Module) else source, ""))
        self.strings = {key: value for key, value in entries.items() if isinstance(value, str)}
        self._tensors = {
            key: value
            for key, value in entries.items()
            if isinstance(value, Tensor) and (self.strings or not key.startswith(_SAMPLE_PREFIXES))
        }
        index = LazyStateDict.from_tensors(name, self._tensors)
        self.locations = {
            key: TensorLocation("", 0, 0, index.dtypes[key], shape) for key, shape in index.shapes.items()
        }
        self.tensors = LazyStateDict(name, index.shapes, index.dtypes, self.read)

    def read(self, name: str) -> Tensor:
        tensor = self._tensors[name]
        if tensor.is_meta or is_dtensor(tensor):
            raise IncompatibleTowerError(
                f"{name} of {self.repository.name} is offloaded or sharded, so its values cannot be read. Pass a "
                "complete state dict, or the path of the saved model."
            )
        return tensor.detach().cpu()


def _iter_flat_entries(entries: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in entries.items():
        if isinstance(value, Mapping):
            yield from _iter_flat_entries(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _read_config(module: nn.Module) -> dict[str, Any]:
    """Return the config of the vision model in `module`, and the provenance record of a patched host."""
    config_objects = (vars(child).get("config") for child in module.modules())
    unique_configs: dict[int, Any] = {id(config): config for config in config_objects if hasattr(config, "to_dict")}
    configs = [{**config.to_dict(), "model_type": config.model_type} for config in unique_configs.values()]
    vision_configs = (config for config in configs if "patch_size" in config and "vision_config" not in config)
    record = next((config[RECORD_KEY] for config in configs if config.get(RECORD_KEY)), None)
    return {**next(vision_configs, {}), RECORD_KEY: record}
