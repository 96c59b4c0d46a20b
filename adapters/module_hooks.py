"""Temporary changes to how the modules of a host run. Each is undone on exit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Callable

from torch import nn


class ForwardInterruptedError(Exception):
    """Unwinds a forward pass whose remainder is not needed."""


@contextmanager
def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Make `module` call `forward` in place of its own. Its hooks still run."""
    instance_forward = vars(module).get("forward")  # accelerate's hooks set one
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if instance_forward is not None:
            vars(module)["forward"] = instance_forward


@contextmanager
def override_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Replace the `forward` of each module inside the `with` block. The modules' hooks still run."""
    with ExitStack() as stack:
        for module, forward in forwards.items():
            stack.enter_context(replace_forward(module, forward))
        yield


def capture_call_kwargs(module: nn.Module, function: Callable[[], object]) -> dict[str, Any] | None:
    """Run `function` until it calls `module`, and return the keyword arguments of that call, or None without one."""
    calls: list[dict[str, Any]] = []

    def interrupt_forward(_module: nn.Module, _args: object, kwargs: dict[str, Any]) -> None:
        calls.append(kwargs)
        raise ForwardInterruptedError

    try:
        # The hook comes first, so that FSDP does not gather weights for a call that never runs.
        with module.register_forward_pre_hook(interrupt_forward, prepend=True, with_kwargs=True):
            function()
    except ForwardInterruptedError:
        return calls[0]
    return None
