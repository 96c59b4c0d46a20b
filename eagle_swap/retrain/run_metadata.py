"""Reads and writes `eagle_retrain.json`, which identifies the run that a checkpoint directory belongs to."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from ..files import check_output_available, write_text
from ..utils import check_format_version, check_resume_config, read_json_object

_FILE_NAME = "eagle_retrain.json"
_FORMAT_VERSION = 1


def check_run_metadata(checkpoint_directory: Path, run_metadata: dict[str, Any]) -> None:
    """Raise `ConfigError` unless `checkpoint_directory` is new, empty, or that of a run with `run_metadata`."""
    path = checkpoint_directory / _FILE_NAME
    if not path.is_file():
        check_output_available(checkpoint_directory, is_directory=True)
        return
    saved_metadata = read_json_object(path)
    check_format_version(path, saved_metadata.get("format"), _FORMAT_VERSION)
    check_resume_config(checkpoint_directory, saved_metadata, run_metadata, keys=run_metadata)


def read_saved_records_hash(checkpoint_directory: Path) -> str | None:
    """Return the hash of the records of the run in `checkpoint_directory`, or None if it holds no run."""
    path = checkpoint_directory / _FILE_NAME
    return read_json_object(path).get("data") if path.is_file() else None


def write_run_metadata(checkpoint_directory: Path, run_metadata: dict[str, Any]) -> None:
    text = json.dumps({"format": _FORMAT_VERSION, **run_metadata}, indent=2) + "\n"
    write_text(checkpoint_directory / _FILE_NAME, text, replace=True)
