"""Reports a missing model or tower, or the start of the work, before a command spends seconds importing torch."""

from __future__ import annotations

from ..model_catalog import MODELS
from ..utils import check_location, check_tower_location, logger


def announce_inputs(tower: str, model: str | None = None) -> None:
    """Raise `DataError` if `tower` or `model` is a path that does not exist, and otherwise log the first line."""
    if "#" not in tower:  # `open_tower` decides whether that is part of the path
        check_tower_location(tower, model)
    if model is not None and model.lower() not in MODELS and not model.lower().endswith((".yaml", ".yml")):
        check_location(model)
    logger.info(f"Opening {tower}")
