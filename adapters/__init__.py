"""Support for each host architecture. The other packages access hosts only through these interfaces."""

from typing import TYPE_CHECKING

from ..utils.import_utils import create_lazy_exports

if TYPE_CHECKING:
    from .base import (
        HostAdapter,
        HostCheckpoint,
        HostReference,
        HostTowerState,
        TensorUpdates,
        UnsupportedModelError,
        get_config_dict,
    )
    from .generic_runner import GenericRunner
    from .host_inputs import pad_left
    from .image_inputs import EncodedImages, ProcessedImage
    from .loaded_model import (
        LoadedRepository,
        check_model_input,
        check_processor_components,
        open_runner,
        preserve_model_state,
    )
    from .loading import create_runner, load_runner
    from .module_hooks import override_forwards, replace_forward
    from .original.llava_tower_export import format_tower_directory_name
    from .preprocessing import ImagePreprocessor, TransformersPreprocessor, UntiledPreprocessor
    from .prompt_groups import PrefixContext, SharedPrefixPrompts
    from .prompt_templates import SHORT_ANSWER_TEMPLATE, YES_NO_TEMPLATE
    from .registry import find_host, list_adapters, resolve_host
    from .runner import ModelRunner
    from .transformers_adapter import Adapter
else:
    __getattr__, __dir__ = create_lazy_exports(__name__)

__all__ = [
    "Adapter",
    "EncodedImages",
    "GenericRunner",
    "HostAdapter",
    "HostCheckpoint",
    "HostReference",
    "HostTowerState",
    "ImagePreprocessor",
    "ModelRunner",
    "ProcessedImage",
    "SharedPrefixPrompts",
    "TensorUpdates",
    "TransformersPreprocessor",
    "UntiledPreprocessor",
    "create_runner",
    "find_host",
    "list_adapters",
    "resolve_host",
]
