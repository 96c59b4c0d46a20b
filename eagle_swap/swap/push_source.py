"""Opens what `push_to_hub` was given as a tower or as a swapped model, and stages its files and its card."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from ..adapters import HostReference, UnsupportedModelError, resolve_host
from ..checkpoint import has_default_weight_file
from ..errors import DataError, IncompatibleTowerError
from ..tower import Provenance, has_tower_header, open_tower
from ..utils import LocalRepository, open_repository
from .host_provenance import read_host_provenance
from .hub_card import format_model_usage, format_tower_usage, read_base_metadata, render_hub_card
from .metadata import NAME
from .model_card import INHERITED_KEY_PREFIXES, get_hub_id, read_card_metadata
from .push_files import UploadStage

_CARD_FILE = "README.md"


class StagedUpload(NamedTuple):
    """`files` maps each path in the repository to a local file. `skipped` lists the directory's other files."""

    files: dict[str, Path]
    skipped: list[str]
    card: str
    has_license: bool


def stage_upload(
    location: str,
    repo_id: str,
    temp_directory: Path,
    *,
    base: str | None,
    license_id: str | None,
    keep_image_records: bool,
    force: bool,
) -> StagedUpload:
    """Write the redacted files into `temp_directory`. The arguments and the errors are those of `push_to_hub`."""
    stage = UploadStage(temp_directory, repo_id, keep_image_records=keep_image_records)
    directory = open_repository(location) if Path(location).is_dir() else None
    host = _find_host(directory) if directory else None
    if directory and host:
        provenance = read_host_provenance(location)
        _check_provenance(location, provenance, force, is_swapped=NAME in directory.file_sizes)
        usage = format_model_usage(repo_id, host)
        stage.add_directory(directory)
        # An unguided tower does not record the model that received it.
        recorded_base = (
            provenance.guide.name if provenance and provenance.guide and not provenance.other_guides else None
        )
    else:
        tower = open_tower(location)
        provenance = tower.provenance
        _check_provenance(location, provenance, force, is_swapped=True)
        usage = format_tower_usage(repo_id, provenance, base)
        if directory and has_default_weight_file(directory) and not has_tower_header(tower.checkpoint):
            stage.add_directory(directory)
        else:
            stage.add_tower(tower)
        recorded_base = provenance.parent if provenance else None
    metadata = _collect_metadata(Path(location), base, recorded_base, license_id, is_model=host is not None)
    card = render_hub_card(repo_id, usage, provenance, {"license": "unknown", **metadata})
    stage.add_bytes(_CARD_FILE, card.encode())
    skipped = [name for name in directory.file_sizes if name not in stage.files] if directory else []
    return StagedUpload(stage.files, skipped, card, "license" in metadata)


def _find_host(directory: LocalRepository) -> HostReference | None:
    """Return None for a directory that holds only a tower, as a swap for LAVIS writes it."""
    if directory.file_sizes.keys().isdisjoint(("config.json", "adapter_config.json")):
        return None
    try:
        return resolve_host(directory.root.absolute())
    except UnsupportedModelError:
        return None


def _check_provenance(location: str, provenance: Provenance | None, force: bool, *, is_swapped: bool) -> None:
    if force:
        return
    if provenance is None and not is_swapped:
        raise DataError(f"{location} has no record of a swap. Pass the --out of a swap, or --force to upload it.")
    if provenance and not provenance.accepted:
        raise IncompatibleTowerError(
            f"`train` rejected the tower in {location}. {provenance.describe_validation()} Pass --force to upload it."
        )


def _collect_metadata(
    path: Path, base: str | None, recorded_base: str | None, license_id: str | None, *, is_model: bool
) -> dict[str, Any]:
    """Prefer the options, then the card that a swap wrote, then the card of the recorded base."""
    key_prefixes = (*INHERITED_KEY_PREFIXES, "base_model") if is_model else ("license", "base_model")
    metadata = read_card_metadata(path / _CARD_FILE, key_prefixes)
    hub_id = get_hub_id(str(metadata.pop("base_model", "")))
    if base or license_id:
        metadata = {key: value for key, value in metadata.items() if not key.startswith("license")}
    base_name = base or hub_id or recorded_base
    if base_name and not license_id and "license" not in metadata:
        metadata.update(read_base_metadata(base_name, path.parent))
    elif base_name:
        metadata["base_model"] = get_hub_id(base_name)
    return {**metadata, "license": license_id} if license_id else metadata
