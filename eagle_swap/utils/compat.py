"""Every branch on a Python version, a library version or a platform feature.

Each function imports its library when it is called, so importing this module is cheap.
"""

from __future__ import annotations

import os
import re
import sys
from contextlib import AbstractContextManager, nullcontext
from importlib import metadata
from typing import TYPE_CHECKING, Any, Callable, TypeVar

from ..errors import ConfigError
from .formatting import summarize_exception

if TYPE_CHECKING:
    import torch

_Result = TypeVar("_Result")
# By device index, since torch before 2.6 cannot report the value that was set.
_gpu_memory_fractions: dict[int | None, float] = {}


def list_entry_points(group: str) -> list[metadata.EntryPoint]:
    """Return the installed entry points in `group`."""
    if sys.version_info >= (3, 10):
        return list(metadata.entry_points(group=group))
    return list(metadata.entry_points().get(group, ()))


def get_installed_version(distribution: str) -> str | None:
    """Return the version of an installed distribution without importing it, or None."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def is_torch_older_than(version: str) -> bool:
    """Compare as versions, which torch's own string class does."""
    import torch

    return torch.__version__ < version


def count_available_cores() -> int:
    """Return the number of CPU cores that this process may use. Only some platforms report the affinity mask."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def start_new_os_process_group() -> None:
    """Leave the parent's POSIX process group, and so stop receiving its signals. Does nothing on Windows."""
    if hasattr(os, "setpgrp"):
        os.setpgrp()


def cpu_supports_bf16() -> bool:
    """Return whether the CPU has bf16 instructions. False if torch is too old to report them."""
    import torch

    probe_names = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    return any(hasattr(torch.cpu, name) and getattr(torch.cpu, name)() for name in probe_names)


def cpu_supports_fp16() -> bool:
    """Return whether torch has the CPU kernels that a vision tower needs in fp16. Torch 2.0 has none of them."""
    import torch

    values = torch.ones(1, 1, 1, 1, dtype=torch.float16, device="cpu")
    try:
        torch.layer_norm(torch.conv2d(values, values) @ values, [1]).softmax(dim=-1)
    except RuntimeError:
        return False
    return True


def create_autocast(device: torch.device, dtype: torch.dtype | None = None) -> AbstractContextManager[Any]:
    """Return a context that autocasts to `dtype`, or that disables autocast if `dtype` is None or fp32.

    Even when it is disabled, `torch.autocast` of older releases rejects `mps`, and bf16 on a GPU before Ampere.
    """
    import torch

    if dtype not in (None, torch.float32):
        return torch.autocast(device.type, dtype)
    try:
        return torch.autocast(device.type, enabled=False)
    except RuntimeError:
        return nullcontext()


def count_tensor_bytes(tensor: torch.Tensor) -> int:
    """Return `tensor.nbytes`, which was added in torch 2.1."""
    return tensor.numel() * tensor.element_size()


def is_dtensor(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` is a `DTensor`, without importing that class, which older torch lacks."""
    return type(tensor).__name__ == "DTensor"


def to_fp64(tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor` in fp64. On `mps`, which has no fp64, the result is on the CPU."""
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).double()


def is_compiling() -> bool:
    """Return whether `torch.compile` is tracing the caller. `torch.compiler.is_compiling` was added in torch 2.3."""
    import torch

    if hasattr(torch, "compiler") and hasattr(torch.compiler, "is_compiling"):
        return torch.compiler.is_compiling()
    return hasattr(torch, "_dynamo") and torch._dynamo.is_compiling()


def compile_with_fallback(function: Callable[..., _Result], **compile_kwargs: Any) -> Callable[..., _Result]:
    """Return `torch.compile(function)`, which logs a warning and runs eagerly from the first failed compilation on.

    Compilation needs a C compiler, Triton on a GPU, and a Python version and platform that torch's release supports.
    """
    import torch

    from .logging import logger

    selected_function: Callable[..., _Result] = function

    def select_eager_function(error: Exception) -> None:
        nonlocal selected_function
        selected_function = function
        reason = summarize_exception(getattr(error, "inner_exception", error))
        logger.warning(f"torch.compile failed, so this run uses eager execution: {reason}")

    def run_function(*args: Any) -> _Result:
        if selected_function is not function:
            try:
                return selected_function(*args)
            except torch._dynamo.exc.TorchDynamoException as error:
                select_eager_function(error)
        return function(*args)

    try:
        selected_function = torch.compile(function, **compile_kwargs)
    except (RuntimeError, ImportError) as error:
        select_eager_function(error)
    return run_function


def cap_hub_timeout() -> None:
    """Lower an `HF_HUB_ETAG_TIMEOUT` that overflows `poll`, which would fail every new connection of httpcore2."""
    from huggingface_hub import constants

    max_seconds = 2**31 // 1000
    if getattr(constants, "HF_HUB_ETAG_TIMEOUT", 0) > max_seconds:
        constants.HF_HUB_ETAG_TIMEOUT = max_seconds


def get_gpu_memory_fraction(device: torch.device) -> float:
    """Return the fraction of the memory of `device` that this process may allocate."""
    import torch

    if hasattr(torch.cuda, "get_per_process_memory_fraction"):
        return torch.cuda.get_per_process_memory_fraction(device)
    return _gpu_memory_fractions.get(device.index, 1.0)


def set_gpu_memory_fraction(fraction: float, device: torch.device) -> None:
    """Limit the fraction of the memory of `device` that this process may allocate."""
    import torch

    torch.cuda.set_per_process_memory_fraction(fraction, device)
    _gpu_memory_fractions[device.index] = fraction


def require_transformers_5(model_name: str) -> None:
    """Raise `ConfigError` if the installed transformers is too old to load `model_name`."""
    import transformers

    version = transformers.__version__
    if int(version.split(".")[0]) < 5:
        raise ConfigError(
            f"Loading {model_name} needs transformers 5, but {version} is installed. "
            "Use an environment with transformers 5."
        )


def generate_prepends_start_token() -> bool:
    """Return whether `generate(inputs_embeds=...)` may start its output with the BOS token, as in transformers 4."""
    import transformers

    return transformers.__version__.startswith("4.")


def llama_accepts_4d_attention_mask() -> bool:
    """Return whether transformers is 4.37, which LLaVA pins. Earlier ones reject a 4D mask; later ones invert it."""
    import transformers

    return transformers.__version__.startswith("4.37.")


def require_timm_vision_transformer() -> None:
    """Raise `ConfigError` if timm is too old to build a tower, as is 0.4.12, which LAVIS pins."""
    import timm

    if tuple(map(int, re.findall(r"\d+", timm.__version__)[:3])) < (0, 6, 13):
        raise ConfigError(
            f"Building the tower needs timm 0.6.13 or later, but {timm.__version__} is installed. LAVIS, LLaVA and "
            "MiniGPT-4 run on that version. Run: pip install --no-deps timm==0.6.13"
        )


def timm_supports_meta_device() -> bool:
    """Return whether timm can construct a ViT on the meta device, which needs timm 1.0."""
    import timm

    return not timm.__version__.startswith("0.")


def get_pillow_version() -> str:
    """Return the version of Pillow, which determines the image formats that can be decoded."""
    import PIL

    return PIL.__version__
