"""Writes the tower file (docs/formats.md), and opens it or any third-party checkpoint as a tower."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, Union

from torch import Tensor, nn

from ..checkpoint import CheckpointReader, has_pickle_suffix, save_tensors
from ..errors import ConfigError, DataError, EagleError
from ..files import atomic_file
from ..model_catalog import MODELS
from ..utils import LocalRepository, PathLike, check_tower_location, open_repository
from .config import NATIVE_KIND, NumericsConfig, TowerArchitecture
from .delta import CHECKSUM_PREFIX, DeltaIndex, ParentTower, compute_checksums
from .layouts import TIMM_LAYOUT
from .llava_load_order import resolve_load_order
from .loaded_source import LoadedCheckpoint
from .native import build_native_layout
from .provenance import HEADER_KEY, Provenance, encode_provenance, pack_tensors, read_provenance
from .provenance_records import (
    InMemoryRecord,
    find_matching_provenance,
    iter_directory_records,
    iter_embedded_records,
    open_sibling_record,
)
from .selection import select_tower, split_tower_key
from .weights import TowerWeights

_VISION_PREFIX = "vision."
_TEXT_PREFIX = "tuned_text."


@dataclass(frozen=True)
class TowerCheckpoint:
    """The result of `open_tower`.

    Attributes:
        name: The tower as the user named it.
        weights: The tensors, by canonical name.
        numerics: None for a third-party tower without a config file.
        provenance: None for a third-party tower.
        checkpoint: The weight files. For an original LLaVA, those that `mm_vision_tower` names.
        repository: The file, directory or hub repository that `name` refers to.
        delta: None unless this is a delta file. Its omitted tensors are read from the parent that it names, unless
            `attach_parent` provides another copy.
        has_attached_parent: Whether this is a result of `attach_parent`.
    """

    name: str
    weights: TowerWeights
    numerics: NumericsConfig | None
    provenance: Provenance | None
    checkpoint: CheckpointReader
    repository: LocalRepository
    delta: DeltaIndex | None = None
    has_attached_parent: bool = False

    @property
    def is_delta(self) -> bool:
        return self.delta is not None

    def attach_parent(self, name: str, weights: Mapping[str, Tensor]) -> TowerCheckpoint:
        """Return a delta file's tower with the omitted tensors read from `weights`, or else this tower unchanged.

        The result lacks what `weights` lack, such as a head or a last block that a host does not have. Reading an
        omitted tensor raises `IncompatibleTowerError` if its checksum differs.

        Args:
            name: The model that has `weights`, for messages.
            weights: A tower of the same architecture, by canonical name.
        """
        if self.delta is None:
            return self
        tensors = self.delta.complete_tensors(
            self.checkpoint.tensors, _VISION_PREFIX, lambda: ParentTower(name, weights)
        ).filter_keys(lambda key: key.startswith(_VISION_PREFIX) and key.removeprefix(_VISION_PREFIX) in weights)
        return replace(
            self, weights=TowerWeights(tensors, self.weights.layout, _VISION_PREFIX), has_attached_parent=True
        )

    @property
    def has_text_weights(self) -> bool:
        return any(name.startswith(_TEXT_PREFIX) for name in self.checkpoint.locations)

    def read_text_weights(self) -> dict[str, Tensor]:
        """Return the fine-tuned tensors of the text encoder, under the names of the parent's library."""
        return self.checkpoint.read_with_prefix(_TEXT_PREFIX)

    def describe_rejection(self) -> str | None:
        """Return a message with the validation result if `train` rejected this tower, and otherwise None."""
        if self.provenance is None or self.provenance.accepted:
            return None
        return f"{self.name} was rejected by `train`. {self.provenance.describe_validation()}"


# What `open_tower` accepts: a path or hub id, a module, a state dict, or its own result.
TowerInput = Union[PathLike, nn.Module, Mapping[str, Any], TowerCheckpoint]


def save_tower(
    path: Path,
    weights: Mapping[str, Tensor],
    architecture: TowerArchitecture,
    provenance: Provenance,
    text_weights: Mapping[str, Tensor] | None = None,
    replace: bool = False,
    *,
    omitted_names: Collection[str] | None = None,
) -> None:
    """Write a tower file atomically, in fp32.

    Args:
        path: A `torch.save` file if it ends in `.pt`, `.pth` or `.bin`, and otherwise a safetensors file.
        weights: The tower's tensors, by canonical name.
        architecture: The tower's dimensions.
        provenance: The tower's parent and training run.
        text_weights: The fine-tuned tensors of the text encoder.
        replace: Whether to overwrite an existing file.
        omitted_names: For a delta file, the tensors of `weights` that equal the parent's.

    Raises:
        OutputError: If `path` cannot be written, or exists and `replace` is false.
    """
    omitted_shapes = {}
    checksums = {}
    for name in omitted_names or ():
        tensor = weights[name]
        omitted_shapes[name] = tuple(tensor.shape)
        checksums[CHECKSUM_PREFIX + name] = compute_checksums(tensor)
    tensors, header = encode_provenance(provenance, architecture, None if omitted_names is None else omitted_shapes)
    tensors.update(checksums)
    tensors.update(
        pack_tensors(_VISION_PREFIX, {name: weights[name] for name in weights if name not in omitted_shapes})
    )
    tensors.update(pack_tensors(_TEXT_PREFIX, text_weights or {}))
    with atomic_file(path, replace) as temp_path:
        save_tensors(temp_path, tensors, {HEADER_KEY: header}, pickled=has_pickle_suffix(path))


def open_tower(name: TowerInput) -> TowerCheckpoint:
    """Open a tower in any layout. Tensors are read on demand, and once here if a provenance record must be matched.

    Args:
        name: A file, a directory or a hub id. `NAME#KEY` selects one of several towers in it. Also a module
            or a state dict that contains one tower, which is not copied.

    Raises:
        ConfigError: If `name` contains several towers, and `KEY` does not select exactly one.
        DataError: If `name` cannot be read, or contains no complete tower.
        IncompatibleTowerError: If the tower is quantized, or has an unsupported architecture.
    """
    if isinstance(name, TowerCheckpoint):
        return name
    if isinstance(name, (nn.Module, Mapping)):
        return _open_loaded_tower(LoadedCheckpoint(name))
    if not isinstance(name, (str, os.PathLike)):
        raise ConfigError(f"`tower` must be a path, a hub id, a module or a state dict, not a {type(name).__name__}.")
    check_tower_location(split_tower_key(os.fspath(name))[0])
    return _open_location(os.fspath(name), download=True)


def open_parent_tower(tower: TowerCheckpoint, location: PathLike | None = None) -> TowerCheckpoint:
    """Open the model that `tower` was fine-tuned from. From the hub, only its tower is read.

    Args:
        tower: A tower with provenance.
        location: The model, as a short name or as for `open_tower`. Defaults to the recorded name, which is looked up
            as `find_local_parent` does, and then as a short name or hub id.

    Raises:
        DataError: If the model cannot be opened, or is a delta file itself.
    """
    assert tower.provenance is not None
    name = os.fspath(location or find_local_parent(tower) or tower.provenance.parent)
    if (entry := MODELS.get(name.lower())) and not os.path.exists(name):
        name = entry.transformers or name
    try:
        parent = _open_location(name, download=False)
    except EagleError as error:
        if location is not None:
            raise
        raise DataError(
            f"{tower.name} holds only the tensors that changed, and its parent, which has the others, cannot be "
            f"opened: {error} Pass the parent to `eagle-swap convert --parent`, or use the tower with its host."
        ) from error
    if parent.is_delta:
        raise DataError(f"The parent {name} is a delta file itself. Expected a model or a complete tower.")
    parent.weights.download_tensors()
    return parent


def find_local_parent(tower: TowerCheckpoint) -> Path | None:
    """Return the directory with the recorded name of the parent, beside `tower` or in the working directory."""
    parent_name = tower.provenance.parent if tower.provenance else ""
    if not parent_name or Path(parent_name).name != parent_name:
        return None
    paths = (directory / parent_name for directory in (tower.repository.root, Path()))
    return next((path for path in paths if os.path.isfile(path / "config.json")), None)


def _open_location(name: str, *, download: bool) -> TowerCheckpoint:
    """Open a path or hub id. Without `download`, a hub repository is read by ranges."""
    location, key = split_tower_key(name)
    repository = open_repository(location)
    if "mm_vision_tower" in repository.read_json("config.json") and key is None:
        load_order = resolve_load_order(repository)
        checkpoint = CheckpointReader(load_order.tower_source)
        checkpoint.repository.download_files(checkpoint.files if download else [])
        weights = load_order.tower
        records = chain(iter_directory_records(repository), iter_directory_records(checkpoint.repository))
    else:
        checkpoint = CheckpointReader(repository)
        repository.download_files(checkpoint.files if download else [])
        if HEADER_KEY in checkpoint.strings and key is None:
            return _open_tower_file(checkpoint)
        weights = select_tower(checkpoint.tensors, key)
        is_file = Path(location).expanduser().is_file()
        record_repository = open_sibling_record(repository) if is_file else repository
        records = chain(iter_embedded_records(checkpoint), iter_directory_records(record_repository))
    return _build_checkpoint(name, weights, records, checkpoint, repository)


def _open_loaded_tower(checkpoint: LoadedCheckpoint) -> TowerCheckpoint:
    if HEADER_KEY in checkpoint.strings:  # the result of `torch.load` on a tower file
        return _open_tower_file(checkpoint)
    repository = checkpoint.repository
    weights = select_tower(checkpoint.tensors, None)
    return _build_checkpoint(repository.name, weights, iter_directory_records(repository), checkpoint, repository)


def _build_checkpoint(
    name: str,
    weights: TowerWeights,
    records: Iterable[InMemoryRecord],
    checkpoint: CheckpointReader,
    repository: LocalRepository,
) -> TowerCheckpoint:
    provenance = find_matching_provenance(records, weights)
    numerics = _read_config_numerics(checkpoint.repository, weights.architecture)
    if numerics is None and provenance is not None:
        numerics = provenance.numerics
    return TowerCheckpoint(name, weights, numerics, provenance, checkpoint, repository)


def _open_tower_file(checkpoint: CheckpointReader) -> TowerCheckpoint:
    provenance = read_provenance(checkpoint)
    header = json.loads(checkpoint.strings[HEADER_KEY])

    @cache
    def open_parent() -> ParentTower:
        parent = open_parent_tower(tower)
        return ParentTower(parent.name, parent.weights)

    delta = DeltaIndex.from_file(checkpoint, header) if "delta" in header else None
    tensors = delta.complete_tensors(checkpoint.tensors, _VISION_PREFIX, open_parent) if delta else checkpoint.tensors
    architecture = header.get("architecture")
    is_native = isinstance(architecture, dict) and architecture.get("kind") == NATIVE_KIND
    layout = build_native_layout(tensors.shapes, _VISION_PREFIX) if is_native else TIMM_LAYOUT
    weights = TowerWeights(tensors, layout, _VISION_PREFIX)
    repository = checkpoint.repository
    tower = TowerCheckpoint(repository.name, weights, provenance.numerics, provenance, checkpoint, repository, delta)
    return tower


def _read_config_numerics(repository: LocalRepository, architecture: TowerArchitecture) -> NumericsConfig | None:
    """Return the numerics in a config file of transformers or open_clip, or None if there is none."""
    config = repository.read_json("config.json")
    if "model_type" in config:
        return NumericsConfig.from_transformers(config, architecture.kind)
    model_config = repository.read_json("open_clip_config.json").get("model_cfg")
    if not model_config or architecture.kind != "clip" or "timm_model_name" in model_config["vision_cfg"]:
        return None
    vision_config = model_config["vision_cfg"]
    return NumericsConfig(
        head_count=architecture.hidden_size // vision_config.get("head_width", 64),
        activation="quick_gelu" if model_config.get("quick_gelu") else "gelu",
        eps=(vision_config.get("norm_kwargs") or {}).get("eps", 1e-5),
    )
