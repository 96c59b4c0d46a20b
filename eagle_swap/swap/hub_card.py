"""The model card of a pushed repository: the base's license, the load instructions and the recorded verdict."""

from __future__ import annotations

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..adapters import HostReference
from ..model_catalog import EVA, MODELS
from ..tower import Provenance, redact_name, redact_training, strip_directories
from ..utils import cap_hub_timeout, collapse_whitespace, logger, summarize_exception
from .model_card import format_code, format_tower_section, get_hub_id, read_card_metadata, render_card
from .tiling import TILING_KEY

# The repository from which open_clip downloads this parent.
_PARENT_REPOSITORIES = {EVA: "timm/eva_giant_patch14_clip_224.laion400m_s11b_b41k"}
# The hosts whose tiling `--no-tiles` disables.
_TILING_FAMILIES = ("idefics3",)


def read_base_metadata(base: str, search_directory: Path) -> dict[str, Any]:
    """Return `base_model` and the license keys of the card of `base`, as far as they can be read.

    Args:
        base: A short name, a Hub id, or a directory, which may be relative to `search_directory`.
        search_directory: The directory of the tower. A tower file records only the name of a local base.
    """
    from huggingface_hub import hf_hub_download

    local_paths = (directory / Path(base).expanduser() / "README.md" for directory in (Path(), search_directory))
    card_path = next((path for path in local_paths if path.is_file()), None)
    hub_id = None if card_path else get_hub_id(_PARENT_REPOSITORIES.get(base, base))
    if hub_id:
        cap_hub_timeout()
        try:
            card_path = Path(hf_hub_download(hub_id, "README.md"))
        except Exception as error:  # the errors of huggingface_hub share no base class across its versions
            logger.warning(f"Cannot read the model card of {hub_id}: {summarize_exception(error)}")
    return {"base_model": hub_id, **(read_card_metadata(card_path, ("license",)) if card_path else {})}


def render_hub_card(repo_id: str, usage: list[str], provenance: Provenance | None, metadata: dict[str, Any]) -> str:
    """Return the card. It shows only what `redact_training` keeps of `provenance`.

    Args:
        repo_id: The repository.
        usage: The result of `format_tower_usage` or `format_model_usage`.
        provenance: That of the tower, if it has one.
        metadata: The front matter.
    """
    license_name = format_code(metadata.get("license_name") or metadata["license"])
    lines = [f"# {format_code(repo_id)}", "", *usage, "", f"License: {license_name}. The base model's terms apply.", ""]
    if provenance is None:
        lines += ["The tower records no parent, training or validation, so there is no verdict."]
    else:
        lines += format_tower_section(replace(provenance, training=redact_training(provenance)))
    return render_card(lines, metadata)


def format_tower_usage(repo_id: str, provenance: Provenance | None, base: str | None) -> list[str]:
    """Return the Markdown lines that tell how to swap the tower in `repo_id` into its host."""
    host_name, family = _select_host(provenance, base)
    is_untiled = provenance is not None and not provenance.tiles and family in _TILING_FAMILIES
    is_rejected = provenance is not None and not provenance.accepted
    command = ["eagle-swap", "--model", host_name or "MODEL", "--vit", repo_id]
    code = ["import eagle_swap", f"eagle_swap.patch(model, {repo_id!r}{', force=True' if is_rejected else ''})"]
    if is_untiled:
        command.append("--no-tiles")
        code.append(f"processor.image_processor.{TILING_KEY} = False")
    if is_rejected:
        command.append("--force")
    return [
        "A vision tower for eagle-swap. To write a copy of the model that contains it:",
        *_format_code_block([shlex.join(command)]),
        "To swap it into a loaded model:",
        *_format_code_block(code)[:-1],
    ]


def format_model_usage(repo_id: str, host: HostReference) -> list[str]:
    """Return the Markdown lines that tell how to load the swapped model `host` from `repo_id`."""
    checkpoint = host.adapter.open_checkpoint(host)
    introduction = "A vision-language model whose vision tower was replaced with eagle-swap."
    if host.adapter.codebase == "transformers":
        code = checkpoint.format_load_snippet(Path(repo_id)).replace("\\\\", "/")
        return [f"{introduction} It loads without eagle-swap:", *_format_code_block(code.splitlines())[:-1]]
    name = repo_id.rpartition("/")[2]
    # The snippet's comments name paths of this machine.
    code_lines = [line for line in checkpoint.format_load_snippet(Path(name)).splitlines() if not line.startswith("#")]
    return [
        f"{introduction} Download it, and point its config at the tower inside it:",
        *_format_code_block([f"hf download {repo_id} --local-dir {name}", f"eagle-swap relink {name}"]),
        "Then load it:",
        *_format_code_block(list(map(strip_directories, code_lines)))[:-1],
    ]


def _select_host(provenance: Provenance | None, base: str | None) -> tuple[str | None, str | None]:
    """Return the name and the family of a host that accepts the tower, as far as they are known."""
    if provenance and provenance.guide:
        return redact_name(base or provenance.guide.name), provenance.guide.family
    name = redact_name(base or (provenance.parent if provenance else ""))
    hosts = [host for host in MODELS.values() if host.transformers]
    for host in hosts:
        if name in (host.name, host.transformers, host.original):
            return name, host.family
    child = next((host for host in hosts if host.parent.name == name and host.family not in _TILING_FAMILIES), None)
    return (child.name, child.family) if child else (name or None, None)


def _format_code_block(lines: list[str]) -> list[str]:
    """Indent the lines, so that no content can end the block, and surround them with empty lines."""
    return ["", *(f"    {collapse_whitespace(line)}" for line in lines), ""]
