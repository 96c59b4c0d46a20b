"""Uses a model that the caller has loaded, and restores its state afterwards."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from pathlib import Path
from typing import Any

from torch import nn

from ..errors import ConfigError
from ..utils import InMemoryRepository
from .base import get_config_dict
from .loading import create_runner
from .registry import find_host
from .runner import ModelRunner

_MUTABLE_TYPES = (dict, list, set)
_SETTINGS_SUFFIXES = ("config", "processor", "tokenizer")


class LoadedRepository(InMemoryRepository):
    """The configs that `save_pretrained` would write for a loaded model and its processor. It has no files."""

    def __init__(self, model: nn.Module, processor: Any = None) -> None:
        config = get_config_dict(model)
        name = str(config.get("_name_or_path") or type(model).__name__)
        processor = processor[-1] if isinstance(processor, tuple) else processor
        image_processor = getattr(processor, "image_processor", processor)
        preprocessor_config = image_processor.to_dict() if hasattr(image_processor, "to_dict") else {}
        super().__init__(name, Path(), {"config.json": config, "preprocessor_config.json": preprocessor_config})


def check_model_input(model: object, processor: object) -> None:
    """Raise `ConfigError` unless `model` is a module with a `processor`, or a name or a path without one."""
    if isinstance(model, nn.Module):
        if processor is None or isinstance(processor, (str, os.PathLike)):
            raise ConfigError(
                f"A loaded {type(model).__name__} needs its loaded processor, but `processor` is {processor!r}. Pass "
                "`processor=AutoProcessor.from_pretrained(...)`, or `(tokenizer, image_processor)` for the original "
                "LLaVA."
            )
    elif not isinstance(model, (str, os.PathLike)):
        raise ConfigError(f"The model must be a name, a path or a loaded module, not a {type(model).__name__}.")
    elif processor is not None:
        raise ConfigError(f"`processor` is for a loaded model, and {model} is loaded with its own. Omit `processor`.")


def check_processor_components(model: nn.Module, processor: object) -> None:
    """Raise `ConfigError` unless `processor`, for a `model` of transformers, has a tokenizer and an image processor."""
    if not hasattr(processor, "tokenizer") or not hasattr(processor, "image_processor"):
        raise ConfigError(
            f"`processor` must have the tokenizer and the image processor of the {type(model).__name__}, but it is a "
            f"{type(processor).__name__}. Load it with AutoProcessor.from_pretrained."
        )


@contextmanager
def preserve_model_state(model: nn.Module, processor: Any = None) -> Iterator[None]:
    """Restore on exit, also after an exception, everything about `model` and `processor` except tensor values.

    That is each module's attributes, such as its train mode and hooks; each parameter's dtype, device, gradient and
    `requires_grad`; and the settings of configs, processors and tokenizers. No tensor is copied.
    """
    processors = processor if isinstance(processor, tuple) else (processor,)
    with ExitStack() as stack:
        for owner in _list_stateful_objects([*model.modules(), *processors]):
            attributes = {name: (value, _copy_container(value)) for name, value in vars(owner).items()}
            stack.callback(_restore_attributes, owner, attributes)
            if (backend := vars(owner).get("_tokenizer")) is not None and hasattr(backend, "no_padding"):
                stack.callback(_restore_tokenizer_backend, backend, backend.padding, backend.truncation)
        for parameter in model.parameters():
            stack.callback(_restore_parameter, parameter, parameter.data, parameter.grad, parameter.requires_grad)
        yield


@contextmanager
def open_runner(model: nn.Module, processor: Any) -> Iterator[ModelRunner]:
    """Yield the runner of a loaded host, inside `preserve_model_state`.

    Args:
        model: As for `create_runner`.
        processor: As for `create_runner`, or `(tokenizer, image_processor)` for the original LLaVA.

    Raises:
        ConfigError: If `model` cannot be prompted, or `processor` is not of its kind.
    """
    check_model_input(model, processor)
    with preserve_model_state(model, processor):
        tokenizer, processor = processor if isinstance(processor, tuple) and len(processor) == 2 else (None, processor)
        host, adapter = find_host(model)
        if adapter.codebase == "transformers":
            check_processor_components(host, processor)
        yield create_runner(model, processor, tokenizer=tokenizer)


def _list_stateful_objects(roots: list[Any]) -> list[Any]:
    """Return `roots`, and the configs, processors and tokenizers that they hold at any depth."""
    objects_by_id: dict[int, Any] = {}
    while roots:
        owner = roots.pop()
        if id(owner) not in objects_by_id and isinstance(getattr(owner, "__dict__", None), dict):
            objects_by_id[id(owner)] = owner
            roots += [value for name, value in vars(owner).items() if name.endswith(_SETTINGS_SUFFIXES)]
    return list(objects_by_id.values())


def _copy_container(value: Any) -> Any:
    return copy(value) if isinstance(value, _MUTABLE_TYPES) else None


def _restore_attributes(owner: Any, attributes: dict[str, tuple[Any, Any]]) -> None:
    """Refill containers in place, since the handle of a hook refers to its dictionary.

    Attributes that were added are removed: transformers installs hooks on the first forward pass, with a flag that
    would keep it from installing them again.
    """
    for name in vars(owner).keys() - attributes.keys():
        del vars(owner)[name]
    for name, (value, content) in attributes.items():
        vars(owner)[name] = value
        if content is not None and _list_identities(value) != _list_identities(content):
            value.clear()
            (value.extend if isinstance(value, list) else value.update)(content)


def _list_identities(container: Any) -> list[int]:
    return list(map(id, [*container, *container.values()] if isinstance(container, dict) else container))


def _restore_tokenizer_backend(backend: Any, padding: dict[str, Any] | None, truncation: dict[str, Any] | None) -> None:
    """A fast tokenizer keeps the padding and truncation of its latest call, and saves them."""
    backend.no_padding()
    backend.no_truncation()
    if padding:
        backend.enable_padding(**padding)
    if truncation:
        backend.enable_truncation(**truncation)


def _restore_parameter(parameter: nn.Parameter, data: Any, gradient: Any, requires_grad: bool) -> None:
    if (parameter.dtype, parameter.device) != (data.dtype, data.device):
        parameter.data = data
    if parameter.requires_grad != requires_grad:
        parameter.requires_grad_(requires_grad)
    if parameter.grad is not gradient:
        parameter.grad = gradient
