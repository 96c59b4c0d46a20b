"""`push_to_hub`. It checks its arguments before it imports torch, and the repository before it uploads anything."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..errors import ConfigError, DataError, EagleError, OutputError
from ..utils import (
    PathLike,
    format_bytes,
    format_missing_tower_remedy,
    format_truncated_list,
    logger,
    summarize_exception,
)

_REPO_ID = re.compile(r"(?!.*(--|\.\.|\.git$))\w([\w.-]*\w)?/\w([\w.-]{0,94}\w)?", re.ASCII)
_LICENSE_ID = re.compile(r"[a-z0-9][a-z0-9._-]*")
# With these, `create_repo` may have failed only because the repository exists.
_EXISTING_REPOSITORY_STATUSES = (402, 403, 409)


@dataclass(frozen=True)
class PushResult:
    """The result of `push_to_hub`.

    Attributes:
        repo_id: The repository.
        url: Its address, or None after a dry run.
        private: Whether the repository is private.
        files: The size in bytes of each uploaded file, by its path in the repository.
        skipped: The files of the directory that were not uploaded.
        card: The content of `README.md`.
    """

    repo_id: str
    url: str | None
    private: bool
    files: dict[str, int]
    skipped: list[str]
    card: str

    def to_dict(self) -> dict[str, Any]:
        """Return the output of `--json`."""
        return {
            "repo_id": self.repo_id,
            "url": self.url,
            "private": self.private,
            "dry_run": self.url is None,
            "files": dict(self.files),
            "skipped": list(self.skipped),
            "card": self.card,
        }


def push_to_hub(
    path: PathLike,
    repo_id: str,
    *,
    public: bool = False,
    replace: bool = False,
    base: str | None = None,
    license: str | None = None,
    image_records: bool = False,
    force: bool = False,
    dry_run: bool = False,
) -> PushResult:
    """Upload a tower or a swapped model to the Hugging Face Hub in one commit, with a model card.

    Local paths, the dataset's name and its class names are never uploaded. The files at `path` are unchanged.

    Args:
        path: A tower in any layout, or the directory of a swapped or retrained model.
        repo_id: `OWNER/NAME`. The repository is created if it does not exist.
        public: Whether to create a public repository, and to accept an existing public one.
        replace: Whether to replace all files of a repository that has some. Its history keeps them.
        base: The model whose license applies. Defaults to the one that `path` records.
        license: A license id of the Hub, such as `apache-2.0`. Defaults to that of `base`.
        image_records: Whether to upload the ids and the 12 x 12 thumbnails of the training and validation images,
            with which `eval` excludes them.
        force: Whether to accept a tower that `train` rejected, and a model with no record of a swap.
        dry_run: Whether to return the files and the card without creating or uploading anything.

    Raises:
        ConfigError: If an argument is invalid, or `public` is set and the license is unknown.
        DataError: If `path` is missing or malformed.
        IncompatibleTowerError: If `train` rejected the tower.
        OutputError: If the repository is public or has files without `public` or `replace`, or the upload fails.
    """
    location = os.path.expanduser(path)
    _check_arguments(location, repo_id, license)
    logger.info(f"Preparing {location} for {repo_id}")
    from .push_source import stage_upload

    with TemporaryDirectory(prefix="eagle-swap-push-") as temp_directory:
        try:
            upload = stage_upload(
                location,
                repo_id,
                Path(temp_directory),
                base=base,
                license_id=license,
                keep_image_records=image_records,
                force=force,
            )
        except OSError as error:
            raise OutputError(f"Cannot prepare the upload in {temp_directory}: {error}. Set TMPDIR.") from error
        if not upload.has_license:
            message = f"The license of the base model of {location} is unknown. Pass --base or --license."
            if public:
                raise ConfigError(f"{message} Nothing was uploaded.")
            logger.warning(message)
        sizes = {name: file.stat().st_size for name, file in sorted(upload.files.items())}
        url, is_private = (None, not public) if dry_run else _upload_files(repo_id, upload.files, public, replace)
    return PushResult(repo_id, url, is_private, sizes, upload.skipped, upload.card)


def _check_arguments(location: str, repo_id: str, license_id: str | None) -> None:
    if not os.path.exists(location) and not os.path.exists(location.rpartition("#")[0]):
        raise DataError(
            f"{location}: there is no such file or directory. Pass a local tower or swapped model. "
            + format_missing_tower_remedy(location)
        )
    if not _REPO_ID.fullmatch(repo_id):
        raise ConfigError(f"`repo_id` must be OWNER/NAME in letters, digits and single `-`, `_` or `.`: {repo_id!r}.")
    if license_id is not None and not _LICENSE_ID.fullmatch(license_id):
        raise ConfigError(f"`license` must be a lower-case id of the Hub, such as apache-2.0, not {license_id!r}.")


def _upload_files(repo_id: str, files: Mapping[str, Path], public: bool, replace: bool) -> tuple[str, bool]:
    """Return the repository's URL, and whether it is private."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    api = HfApi()
    with _wrap_upload_errors(repo_id):
        is_private, existing_files = _open_repository(api, repo_id, public)
        if not is_private and not public:
            raise OutputError(
                f"{repo_id} exists and is public, so nothing was uploaded. Pass --public, or another REPO_ID."
            )
        if existing_files and not replace:
            raise OutputError(
                f"{repo_id} already has files ({format_truncated_list(existing_files)}), so nothing was uploaded. Pass "
                "--replace to replace them all, or another REPO_ID."
            )
        if is_private and public:
            logger.warning(f"{repo_id} is private and stays so, since its history would be published too.")
        logger.info(f"Uploading {format_bytes(sum(file.stat().st_size for file in files.values()))} to {repo_id}")
        # A loader could prefer a weight file that is left over to the new one.
        operations: list[Any] = [CommitOperationDelete(name) for name in existing_files if name not in files]
        operations += [CommitOperationAdd(name, str(file)) for name, file in files.items()]
        api.create_commit(repo_id, operations, commit_message="Upload with eagle-swap")
    return f"{api.endpoint}/{repo_id}", is_private


def _open_repository(api: Any, repo_id: str, public: bool) -> tuple[bool, list[str]]:
    """Create the repository unless it exists. Return whether it is private, and its files."""
    try:
        api.create_repo(repo_id, private=not public)
    except Exception as error:
        if getattr(getattr(error, "response", None), "status_code", None) not in _EXISTING_REPOSITORY_STATUSES:
            raise
        info = api.model_info(repo_id)
        return info.private is True, [file.rfilename for file in info.siblings if file.rfilename != ".gitattributes"]
    return not public, []


@contextmanager
def _wrap_upload_errors(repo_id: str) -> Iterator[None]:
    try:
        yield
    except EagleError:
        raise
    except Exception as error:  # the errors of huggingface_hub share no base class across its versions
        detail = " ".join(str(error).split())[:400] or summarize_exception(error)
        raise OutputError(
            f"Cannot upload to {repo_id} ({detail}). Check the name, the network, and that `hf auth login` has a token "
            "with write access, then repeat the command."
        ) from error
