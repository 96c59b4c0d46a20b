"""Removes what describes the training data or the local machine from tower files and provenance records."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ..checkpoint import CheckpointReader, pack_json, save_tensors
from .local_paths import get_public_name, strip_json_directories
from .provenance import HEADER_KEY, Provenance, read_provenance
from .provenance_records import InMemoryRecord
from .serialization import TowerCheckpoint

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_IMAGE_ID_TENSORS = ("photos.trained", "photos.validated")
_IMAGE_HASH_PREFIX = "image_hashes."
# Only these entries are kept, so that one which a later release adds is private until it is listed here.
_TRAINING_KEYS = ("recipe", "schedule", "step", "use", "validated", "verdict", "accepted", "token_cosine")
_RESULT_KEYS = (
    "title",
    "items",
    "photos",
    "unit",
    "before",
    "after",
    "change",
    "interval",
    "verdict",
    "summary",
    "accepted",
    "regressions",
    "harmed_metrics",
    "declined_metrics",
)


def redact_name(name: str) -> str:
    """Return a Hub id or a short model name unchanged, and the last component of any path."""
    public_name = get_public_name(name)
    return public_name if _HUB_ID.fullmatch(public_name) else re.split(r"[/\\]", public_name.rstrip("/\\"))[-1]


def redact_training(provenance: Provenance) -> dict[str, Any]:
    """Return `provenance.training` with counts in place of the dataset's name, its class names and any examples."""
    training = provenance.training
    redacted = {key: training[key] for key in _TRAINING_KEYS if key in training}
    if "data" in training or "image_count" in training:
        redacted["image_count"] = training.get("image_count", provenance.trained_image_count)
        redacted["class_count"] = training.get("class_count", len(training.get("classes", ())))
    if training.get("labelled_by"):
        redacted["labelled_by"] = redact_name(str(training["labelled_by"]))
    for key in ("validation", "acceptance"):
        if training.get(key):
            redacted[key] = _redact_result(training[key])
    if "validation" in redacted:
        redacted["validation"].setdefault("photos", len(provenance.validated_on))
    return dict(strip_json_directories(redacted))


def redact_record(record: bytes, name: str, *, keep_image_records: bool) -> bytes:
    """Return a provenance record as `write_redacted_tower` would store it. `name` is for error messages.

    Raises:
        DataError: If the record is damaged.
    """
    from safetensors.torch import save

    tensors, header = _redact_checkpoint(CheckpointReader(InMemoryRecord(name, record)), keep_image_records)
    return save(tensors, {HEADER_KEY: header})


def write_redacted_tower(tower: TowerCheckpoint, path: Path, *, keep_image_records: bool) -> None:
    """Write a safetensors file with the weights of `tower`.

    Args:
        tower: For a tower file, its format and its redacted provenance are kept. Of any other checkpoint, only the
            tower's tensors are.
        path: The output file.
        keep_image_records: Whether to keep the ids and thumbnails of the training and validation images.

    Raises:
        OSError: If the write fails.
    """
    if has_tower_header(tower.checkpoint):
        tensors, header = _redact_checkpoint(tower.checkpoint, keep_image_records)
        save_tensors(path, tensors, {HEADER_KEY: header}, pickled=False)
    else:
        names = (name for mapping in tower.weights.mappings for name in mapping.external_names)
        save_tensors(path, {name: tower.weights.tensors.read(name).contiguous() for name in names}, {}, pickled=False)


def has_tower_header(checkpoint: CheckpointReader) -> bool:
    """Return whether `checkpoint` is a tower file, and not in another library's layout."""
    return HEADER_KEY in checkpoint.strings


def _redact_checkpoint(checkpoint: CheckpointReader, keep_image_records: bool) -> tuple[dict[str, Tensor], str]:
    training = redact_training(read_provenance(checkpoint))
    header = {**json.loads(checkpoint.strings[HEADER_KEY]), "training": training}
    header["parent"] = redact_name(str(header["parent"]))
    for guide in filter(None, [header["guide"], *header.get("other_guides", ())]):
        guide["name"] = redact_name(str(guide["name"]))
        guide.pop("name_digest", None)  # it would confirm a guess of the complete path
    names = [name for name in checkpoint.locations if keep_image_records or not name.startswith(_IMAGE_HASH_PREFIX)]
    tensors = {name: checkpoint.read(name).contiguous() for name in names}
    if not keep_image_records:
        tensors.update({name: pack_json([]) for name in _IMAGE_ID_TENSORS})
    return tensors, json.dumps(header)


def _redact_result(result: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the scores and the verdict of one comparison, or of an acceptance check and each of its tasks and hosts."""
    redacted = {key: result[key] for key in _RESULT_KEYS if key in result}
    for key in ("tasks", "hosts"):
        if key in result:
            redacted[key] = {name: _redact_result(part) for name, part in result[key].items()}
    return redacted
