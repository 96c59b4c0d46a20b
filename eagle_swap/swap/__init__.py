"""Swaps a tower into a host, in memory or on disk."""

from typing import TYPE_CHECKING

from ..utils.import_utils import create_lazy_exports

if TYPE_CHECKING:
    from .block_replay import BlockOutputs, find_feature_blocks, record_outputs, replay_outputs
    from .compatibility import check_accepted, check_base_compatibility, check_blend
    from .host_provenance import inherit_image_records, read_host_provenance, write_provenance
    from .in_memory import LoadedHost, last_swap, patch_llava
    from .inspection import inspect_tower
    from .loaded_provenance import read_current_tower, read_loaded_provenance
    from .metadata import NAME
    from .model_card import render_tower_card
    from .on_disk import DiskSwapResult, swap_on_disk
    from .operation import SwapOperation, SwapReport, blend_tensors
    from .push import PushResult, push_to_hub
    from .tiling import TILING_KEY, HostTiling, detect_tiling, read_host_tiling
    from .weight_switcher import WeightSwitcher, use_tensors
else:
    __getattr__, __dir__ = create_lazy_exports(__name__)
