"""Devices, memory and process groups."""

from typing import TYPE_CHECKING

from ..utils.import_utils import create_lazy_exports

if TYPE_CHECKING:
    from .context import RuntimeContext, open_runtime
    from .data_parallel import GradientReducer
    from .device import PRECISIONS, DeviceConfig
    from .distributed import DistributedContext, select_backend
    from .memory import (
        get_available_gpu_bytes,
        get_usable_gpu_bytes,
        is_out_of_memory_error,
        limit_gpu_memory,
        measure_peak_memory_fraction,
    )
    from .offload import OffloadPool, get_weight_capacity
    from .sharding import import_fsdp2
else:
    __getattr__, __dir__ = create_lazy_exports(__name__)
