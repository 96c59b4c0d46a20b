"""The tower, text encoder and host that `--base` resolves to."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from ..adapters import HostReference, HostTowerState
from ..errors import ConfigError
from ..tower import NumericsConfig, PreprocessingConfig, TowerArchitecture
from .text_encoder import TextEncoder


@dataclass(frozen=True)
class BaseModelComponents:
    """A loaded base model.

    Attributes:
        name: The base as the command line names it.
        architecture: The architecture of `weights`.
        numerics: The attention head count, activation and layer-norm epsilon.
        preprocessing: How images are resized and normalized.
        weights: The tower's tensors by canonical name. For a host with a text encoder, they include the parent
            model's head and any block that the host omits.
        text_encoder: None for a host that was loaded without a parent model.
        host_reference: None for a CLIP-like base.
        host: The tower as the host stores it. None for a CLIP-like base.
    """

    name: str
    architecture: TowerArchitecture
    numerics: NumericsConfig
    preprocessing: PreprocessingConfig
    weights: dict[str, Tensor]
    text_encoder: TextEncoder | None
    host_reference: HostReference | None = None
    host: HostTowerState | None = None

    @property
    def active_block_count(self) -> int:
        """The number of blocks that the host runs, or all blocks for a CLIP-like base."""
        return self.host.active_block_count if self.host else self.architecture.block_count


def check_timm_layout(base: BaseModelComponents, purpose: str) -> None:
    """Raise `ConfigError` if the tower of `base` is native. `purpose` is the subject of the message."""
    if base.architecture.is_native:
        raise ConfigError(
            f"{purpose} needs a CLIP, EVA01 or SigLIP tower with its parent's head and text encoder, but {base.name} "
            f"has a {base.architecture}, which has neither. Train it with the recipe `grounded` or `guided` and "
            "without --lender, and evaluate it on a benchmark that prompts the host."
        )
