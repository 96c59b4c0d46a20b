"""Selects and redacts the files that `push_to_hub` uploads. A file that no loader reads stays on the machine."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from ..checkpoint import CheckpointReader, has_default_weight_file, has_pickle_suffix, list_weight_files, save_tensors
from ..errors import DataError
from ..tower import (
    BASE_DIRECTORY,
    NON_LORA_FILE,
    PROJECTOR_FILE,
    RECORD_FILE,
    RECORD_KEY,
    TOWER_DIRECTORY_PREFIX,
    TowerCheckpoint,
    encode_base64,
    find_bundled_tower,
    format_relink_command,
    has_tower_header,
    iter_directory_records,
    iter_embedded_records,
    redact_name,
    redact_record,
    write_redacted_tower,
)
from ..utils import LocalRepository, open_repository
from .host_provenance import encode_swap_record
from .metadata import NAME

# The name that `open_tower` prefers in a repository.
TOWER_FILE = "model.safetensors"
_MODEL_DIRECTORY = re.compile(
    rf"({BASE_DIRECTORY}/)?({TOWER_DIRECTORY_PREFIX}[\w-]*/|\w+_tokenizer/|additional_chat_templates/)?"
)
_CONFIG_FILE = re.compile(
    rf"((generation|(video_)?preprocessor|processor|tokenizer|adapter|open_clip)_)?config\.json|{re.escape(NAME)}"
)
_UNCHANGED_FILE = re.compile(
    r"tokenizer\.(json|model)|vocab\.(json|txt)|merges\.txt|(spiece|sentencepiece\.bpe)\.model|\w+\.jinja"
    r"|(special_tokens_map|added_tokens|chat_template)\.json|(LICEN[CS]E|NOTICE|USE_POLICY)(\.md|\.txt)?"
    r"|(modeling|configuration|(image_)?processing|tokenization)_\w+\.py"
)
_EXTRA_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin", NON_LORA_FILE, PROJECTOR_FILE)
_PATH_KEY = re.compile(r".*(path|_file|_dir|vision_tower|mlp_adapter)")
_ABSOLUTE_PATH = re.compile(r"(~[\w.-]*|[A-Za-z]:|\\|\.\.?)?([/\\][^/\\\n<>]+){2,}[/\\]?")


class UploadStage:
    """Collects the files of one upload. Redacted copies go into `temp_directory`, and other files are not copied.

    Args:
        temp_directory: An empty directory that outlives the upload.
        repo_id: The repository. Its name is the directory into which the card tells readers to download it.
        keep_image_records: Whether to keep the ids and thumbnails of the training and validation images.

    Attributes:
        files: The local file for each path in the repository.
    """

    def __init__(self, temp_directory: Path, repo_id: str, *, keep_image_records: bool) -> None:
        self.temp_directory = temp_directory
        self.repo_id = repo_id
        self.keep_image_records = keep_image_records
        self.files: dict[str, Path] = {}

    def add_bytes(self, name: str, content: bytes) -> None:
        self._reserve_path(name).write_bytes(content)

    def add_tower(self, tower: TowerCheckpoint) -> None:
        """Add a tower as one safetensors file, with a provenance record unless that file has its own."""
        write_redacted_tower(tower, self._reserve_path(TOWER_FILE), keep_image_records=self.keep_image_records)
        if not has_tower_header(tower.checkpoint) and (record := encode_swap_record(tower, 1.0)):
            self.add_bytes(RECORD_FILE, self._redact_record(record, tower.name))

    def add_directory(self, repository: LocalRepository) -> None:
        """Add the weights, configs, tokenizer, license and provenance records of a model or tower directory.

        Raises:
            DataError: If a file is malformed, or an original LLaVA names a local tower that it has no copy of.
        """
        tower_name = repository.read_json("config.json").get("mm_vision_tower")
        if isinstance(tower_name, str) and os.path.exists(tower_name) and not find_bundled_tower(repository):
            raise DataError(
                f"{repository.name} loads its tower from {tower_name}, which would not be uploaded. "
                f"Run: {format_relink_command(repository.root)}"
            )
        prefixes = dict.fromkeys(name[: name.rfind("/") + 1] for name in repository.file_sizes)
        for prefix in filter(_MODEL_DIRECTORY.fullmatch, prefixes):
            self._add_model_files(open_repository(repository.root / prefix), prefix)

    def _add_model_files(self, directory: LocalRepository, prefix: str) -> None:
        weight_files = list_weight_files(directory) if has_default_weight_file(directory) else []
        for name in weight_files + [name for name in _EXTRA_WEIGHT_FILES if name in directory.file_sizes]:
            self._add_weight_file(directory, name, prefix)
        for name in directory.file_sizes:
            if name == RECORD_FILE:
                self.add_bytes(prefix + name, self._redact_record((directory.root / name).read_bytes(), directory.name))
            elif _CONFIG_FILE.fullmatch(name):
                config = self._redact_json(directory.read_json(name), "", directory)
                self.add_bytes(prefix + name, (json.dumps(config, indent=2) + "\n").encode())
            elif _UNCHANGED_FILE.fullmatch(name):
                self.files[prefix + name] = directory.root / name

    def _add_weight_file(self, directory: LocalRepository, name: str, prefix: str) -> None:
        """Rewrite the file only if it holds more than tensors."""
        checkpoint = CheckpointReader(directory, [name])
        if has_tower_header(checkpoint):  # no model loader reads a tower file
            return
        records = list(iter_embedded_records(checkpoint))
        if not records and checkpoint.strings.keys() <= {"format"}:
            self.files[prefix + name] = directory.root / name
            return
        tensors = {key: checkpoint.read(key).contiguous() for key in checkpoint.locations}
        save_tensors(self._reserve_path(prefix + name), tensors, {}, pickled=has_pickle_suffix(Path(name)))
        if records:
            self.add_bytes(prefix + RECORD_FILE, self._redact_record(records[0].content, directory.name))

    def _redact_record(self, record: bytes, source_name: str) -> bytes:
        return redact_record(record, source_name, keep_image_records=self.keep_image_records)

    def _redact_json(self, value: Any, key: str, directory: LocalRepository) -> Any:
        if isinstance(value, dict):
            return {item_key: self._redact_json(item, item_key, directory) for item_key, item in value.items()}
        if isinstance(value, list):
            return [self._redact_json(item, key, directory) for item in value]
        if not isinstance(value, str) or not value:
            return value
        if key == RECORD_KEY:
            records = [record.content for record in iter_directory_records(directory)]  # that of the config is last
            return encode_base64(self._redact_record(records[-1], directory.name)) if records else None
        if not _PATH_KEY.fullmatch(key) and not _ABSOLUTE_PATH.fullmatch(value):
            return value
        if key == "base_model_name_or_path" and has_default_weight_file(directory):
            return self.repo_id  # from the Hub, transformers loads this base and not the weights beside the adapter
        name = redact_name(value)
        config_files = (f"{name}/config.json", f"{BASE_DIRECTORY}/{name}/config.json")
        is_bundled = name != value and any(file in directory.file_sizes for file in config_files)
        # `relink` recognizes a bundled tower or base model by a path with a parent.
        return f"./{self.repo_id.rpartition('/')[2]}/{name}" if is_bundled else name

    def _reserve_path(self, name: str) -> Path:
        path = self.files[name] = self.temp_directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path
