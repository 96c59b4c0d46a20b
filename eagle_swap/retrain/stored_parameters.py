"""The form in which every checkpoint format gives its parameters and their optimizer state."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Callable

from torch import Tensor

WEIGHT_KEY = "weight"
STEP_KEY = "step"
MOMENT_KEYS = ("exp_avg", "exp_avg_sq")
# By parameter name and then by one of the keys above, a function that reads the complete tensor.
StoredParameters = dict[str, dict[str, Callable[[], Tensor]]]


def index_loaded_parameters(parameters: Mapping[str, Mapping[str, Tensor]]) -> StoredParameters:
    """Return readers for tensors that are already loaded or memory-mapped."""
    return {name: {key: tensor.detach for key, tensor in tensors.items()} for name, tensors in parameters.items()}
