"""Local directories and Hugging Face Hub repositories behind one interface that downloads only what is read."""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import IO, Any, cast
from weakref import WeakValueDictionary

from ..errors import DataError, EagleError
from ..model_catalog import MODELS
from .compat import cap_hub_timeout
from .file_io import PathLike, read_json_object
from .formatting import format_bytes, summarize_exception
from .logging import create_progress_bar, logger
from .partial_download import PartialDownload

_HUB_ID_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# A name with one of these suffixes is a missing file, even if it has the form of a Hub id.
_LOCAL_FILE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".yaml", ".yml")
# Any file that can hold a copy of the tower.
_WEIGHT_FILE_PATTERN = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|ot|gguf|onnx|onnx_data|tflite)(\.index\..*json)?"
)
_EXCLUDED_PATH_PATTERN = re.compile(r"(^|/)(\.|checkpoint-\d+/|onnx/)")
_TIMEOUT_SECONDS = 60
# A file of which less than this fraction was read, such as its header, is left to the hub's faster downloader.
_MIN_REUSED_FRACTION = 1e-3
# By path in the cache, so that all repositories that are open on one revision share what has been downloaded.
_partial_downloads: WeakValueDictionary[Path, PartialDownload] = WeakValueDictionary()


class LocalRepository:
    """The files of a model in a local directory.

    Attributes:
        name: The path or Hub id that the user gave, for messages.
        root: The directory that file names are relative to.
        file_sizes: The size in bytes of each file, by its relative POSIX path.
    """

    def __init__(self, name: str, root: Path, file_sizes: dict[str, int]) -> None:
        self.name = name
        self.root = root
        self.file_sizes = file_sizes

    def get_local_path(self, file_name: str) -> Path:
        """Return the local path of a file, downloading it first if necessary."""
        return self.root / file_name

    def is_local(self, file_name: str) -> bool:
        """Return whether a file can be read without a download."""
        return True

    def count_remote_bytes(self, file_name: str, start: int, end: int) -> int:
        """Return the number of bytes that reading a file from `start` to `end` would download."""
        return 0

    @contextmanager
    def open(self, file_name: str) -> Iterator[IO[bytes]]:
        """Open a file as a seekable binary stream. A read error becomes a `DataError`."""
        try:
            with open(self.get_local_path(file_name), "rb") as stream:
                yield stream
        except OSError as error:
            raise DataError(f"Cannot read {self.root / file_name}: {error.strerror}.") from error

    def read_json(self, file_name: str) -> dict[str, Any]:
        """Return the object in a JSON file, or an empty dictionary if the file does not exist."""
        return read_json_object(self.get_local_path(file_name)) if file_name in self.file_sizes else {}

    def list_auxiliary_files(self) -> list[str]:
        """Return all files, such as configs and tokenizers, except weights, hidden files and training checkpoints."""
        return [
            file_name
            for file_name in self.file_sizes
            if not _WEIGHT_FILE_PATTERN.fullmatch(file_name) and not _EXCLUDED_PATH_PATTERN.search(file_name)
        ]

    def download_files(self, file_names: list[str]) -> Path:
        """Make the files available locally, and return the directory that holds them."""
        for file_name in file_names:
            self.get_local_path(file_name)
        return self.root


class InMemoryRepository(LocalRepository):
    """A repository without files. `read_json` returns the entries of `configs`, which are keyed by file name."""

    def __init__(self, name: str, root: Path, configs: dict[str, dict[str, Any]]) -> None:
        super().__init__(name, root, {})
        self._configs = configs

    def read_json(self, file_name: str) -> dict[str, Any]:
        return self._configs.get(file_name, {})


class HubRepository(LocalRepository):
    """One revision of a Hub repository. Files that are not in the cache are read with range requests.

    Those ranges are kept while the repository is open, and are reused if the complete file is downloaded.
    """

    def __init__(self, name: str) -> None:
        from huggingface_hub import HfApi, hf_hub_download

        model_info = HfApi().model_info(name, files_metadata=True)
        listed_sizes = {sibling.rfilename: sibling.size for sibling in model_info.siblings or []}
        # Downloading one small file by branch name records the revision, so that the cache also works offline.
        small_file = min(listed_sizes, key=_get_download_priority)
        snapshot_directory = Path(hf_hub_download(name, small_file)).parents[small_file.count("/")]
        super().__init__(name, snapshot_directory, {})
        self.revision = snapshot_directory.name
        self._partial_downloads: dict[str, PartialDownload] = {}
        # Mirrors of the Hub list files without their sizes.
        self.file_sizes = {file_name: size or self._fetch_size(file_name) for file_name, size in listed_sizes.items()}

    def is_local(self, file_name: str) -> bool:
        return (self.root / file_name).exists()

    def count_remote_bytes(self, file_name: str, start: int, end: int) -> int:
        return 0 if self.is_local(file_name) else self._get_partial_download(file_name).count_missing_bytes(start, end)

    def get_local_path(self, file_name: str) -> Path:
        from huggingface_hub import hf_hub_download

        if not self.is_local(file_name):
            size = self.file_sizes.get(file_name, 0)
            download = _partial_downloads.get(self.root / file_name)
            missing_bytes = download.count_missing_bytes(0, size) if download else size
            if _WEIGHT_FILE_PATTERN.fullmatch(file_name) and not file_name.endswith(".json"):
                logger.info(f"Downloading {self.name}/{file_name} ({format_bytes(missing_bytes)})")
            with _wrap_download_errors(f"{self.name}/{file_name}"):
                if download and size - missing_bytes > _MIN_REUSED_FRACTION * size:
                    self._complete_download(file_name, download, missing_bytes)
                hf_hub_download(self.name, file_name, revision=self.revision)
            self._partial_downloads.pop(file_name, None)
        return self.root / file_name

    @contextmanager
    def open(self, file_name: str) -> Iterator[IO[bytes]]:
        if self.is_local(file_name):
            with super().open(file_name) as stream:
                yield stream
            return
        with _wrap_download_errors(f"{self.name}/{file_name}"):
            yield cast("IO[bytes]", self._get_partial_download(file_name).open())

    def _get_partial_download(self, file_name: str) -> PartialDownload:
        from huggingface_hub import hf_hub_url

        download = _partial_downloads.get(self.root / file_name)
        if download is None:
            fetch_range = partial(_fetch_range, hf_hub_url(self.name, file_name, revision=self.revision))
            download = PartialDownload(self.file_sizes[file_name], fetch_range, self.root.parents[1])
        self._partial_downloads[file_name] = _partial_downloads[self.root / file_name] = download
        return download

    def _complete_download(self, file_name: str, download: PartialDownload, missing_bytes: int) -> None:
        """Write the file as a blob of the hub's cache, which `hf_hub_download` then links instead of downloading."""
        etag = self._fetch_metadata(file_name).etag or ""
        if not re.fullmatch(r"[0-9a-f]{64}", etag):  # only a file in LFS has a SHA-256 that can be verified
            return
        blob_path = self.root.parents[1] / "blobs" / etag
        temp_path = blob_path.with_name(f"{etag}.{uuid.uuid4().hex}.incomplete")
        digest = hashlib.sha256()
        try:
            with open(temp_path, "wb") as stream, create_progress_bar(file_name, missing_bytes, "B") as progress:
                for content, is_downloaded in download.iter_content():
                    stream.write(content)
                    digest.update(content)
                    progress.update(len(content) if is_downloaded else 0)
            if digest.hexdigest() != etag:
                raise OSError(f"its SHA-256 is {digest.hexdigest()}, expected {etag}")
            temp_path.replace(blob_path)
        finally:
            temp_path.unlink(missing_ok=True)

    def _fetch_size(self, file_name: str) -> int:
        if self.is_local(file_name):
            return (self.root / file_name).stat().st_size
        return self._fetch_metadata(file_name).size or 0

    def _fetch_metadata(self, file_name: str) -> Any:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        return get_hf_file_metadata(hf_hub_url(self.name, file_name, revision=self.revision), timeout=_TIMEOUT_SECONDS)


def open_repository(name: PathLike) -> LocalRepository:
    """Open a directory, a single file (as a repository of that file only) or a Hub id.

    If the Hub is unreachable, a cached snapshot is used.

    Raises:
        DataError: If `name` does not exist, or can be neither downloaded nor found in the cache.
    """
    name = os.fspath(name)
    path = Path(name).expanduser()
    if path.is_file():
        return LocalRepository(name, path.parent, {path.name: path.stat().st_size})
    if path.is_dir():
        return _open_directory(name, path)
    check_location(name)
    with _wrap_download_errors(name):
        try:
            return HubRepository(name)
        except Exception:
            snapshot_directory = _find_cached_snapshot(name)
            if snapshot_directory is None:
                raise
            return _open_directory(name, snapshot_directory)


def check_location(name: str) -> None:
    """Raise `DataError` unless `name` is an existing path or has the form of a Hub id."""
    if _is_missing_path(name):
        matches = get_close_matches(name.lower(), MODELS, n=1)
        hint = f" Did you mean {matches[0]}? `eagle-swap models` lists the short names." if matches else ""
        raise DataError(f"{name}: there is no such file or directory.{hint}")


def check_tower_location(name: str, model: str | None = None) -> None:
    """Like `check_location`, but the error names the command that trains a tower for `model`."""
    if _is_missing_path(name):
        raise DataError(f"{name}: there is no such file or directory. {format_missing_tower_remedy(name, model)}")


def format_missing_tower_remedy(path: str, model: str | None = None) -> str:
    """Return a sentence with the `train` command that writes the tower file `path` for `model`."""
    output_path = path if path.lower().endswith((".pt", ".safetensors")) else "eagle.pt"
    arguments = ["--base", model or "MODEL", "--data", "DATASET", "--out", os.path.expanduser(output_path)]
    return (
        f"eagle-swap includes no fine-tuned tower. Train one with `eagle-swap train {shlex.join(arguments)}`, "
        "on a dataset such as that of `eagle-swap data download coco --out coco --photos 500`."
    )


def _is_missing_path(name: str) -> bool:
    is_hub_id = _HUB_ID_PATTERN.fullmatch(name) and not name.lower().endswith(_LOCAL_FILE_SUFFIXES)
    path = Path(name).expanduser()
    return not (is_hub_id or path.is_file() or path.is_dir())


def _fetch_range(url: str, start: int, end: int) -> bytes:
    """Return the bytes of `url` from `start` to `end`, or all of them if the server ignores ranges."""
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

    headers = {**build_hf_headers(), "Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    response = http_backoff("GET", url, headers=headers, timeout=_TIMEOUT_SECONDS)
    hf_raise_for_status(response)
    return response.content


def _open_directory(name: str, root: Path) -> LocalRepository:
    paths = sorted(path for path in root.rglob("*") if path.is_file())
    return LocalRepository(name, root, {path.relative_to(root).as_posix(): path.stat().st_size for path in paths})


def _get_download_priority(file_name: str) -> tuple[bool, bool, bool]:
    """Return a sort key that puts `config.json` first, then other top-level files that are not weights."""
    return "/" in file_name, bool(_WEIGHT_FILE_PATTERN.fullmatch(file_name)), file_name != "config.json"


def _find_cached_snapshot(hub_id: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for file_name in ("config.json", "open_clip_config.json"):
        cached_path = try_to_load_from_cache(hub_id, file_name)
        if isinstance(cached_path, str):
            return Path(cached_path).parent
    return None


@contextmanager
def _wrap_download_errors(description: str) -> Iterator[None]:
    cap_hub_timeout()
    try:
        yield
    except EagleError:
        raise
    except Exception as error:  # the errors of huggingface_hub share no base class across its versions
        raise DataError(
            f"{description} is not available locally and cannot be downloaded ({summarize_exception(error)}). "
            "Check the name, the network and `hf auth login`, or pass a local directory."
        ) from error
