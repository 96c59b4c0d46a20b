"""`Recipe`: the loss weights and optimizer settings of a run, with their validation and YAML form."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import ConfigError
from ..utils import PathLike, read_yaml
from .losses import LossRequirements, get_loss_requirements, list_loss_names

RECIPE_DIRECTORY = Path(__file__).with_name("recipes")
_UNBOUNDED = 1e15
# The caption loss adds the exponential of a shift to 1, in fp32.
_MAX_LOGIT_SHIFT = 10
_MAX_CAPTION_TOKENS = 1024


class KeySpec(NamedTuple):
    """The values that a recipe key accepts, and the standard terms for it.

    Attributes:
        value_type: `float`, `int`, `bool`, or `str` for a key that accepts only its `choices`.
        standard_terms: What other libraries call the setting. The error for an unknown key suggests by these.
        choices: The accepted strings. `auto` is stored as None.
        positive: Whether 0 is rejected.
        maximum: The largest accepted number.
        stored_with: A loss key. If it is set, `Recipe.to_dict` has this key only while that loss is enabled, so that
            the stored form of recipes without the loss does not change.
    """

    value_type: type
    standard_terms: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()
    positive: bool = False
    maximum: float = _UNBOUNDED
    stored_with: str | None = None


# The keys and their order are part of the checkpoint and tower formats.
RECIPE_KEYS = {
    "contrastive": KeySpec(float, ("contrastive_loss_weight",)),
    "sigmoid": KeySpec(float, ("sigmoid_loss_weight",)),
    "anchor": KeySpec(float, ("feature_anchor_loss_weight", "feature_anchor")),
    "guide": KeySpec(float, ("class_ranking_loss_weight", "class_ranking")),
    "masks": KeySpec(str, ("masks_per_image",), choices=("all", "one")),
    "supervise": KeySpec(str, ("pooling",), choices=("sequence", "class", "both")),
    "tune_text": KeySpec(bool, ("train_text_encoder",)),
    "blocks": KeySpec(int, ("trainable_layers", "layers", "num_layers"), choices=("all", "auto"), positive=True),
    "batch": KeySpec(int, ("batch_size", "train_batch_size", "global_batch_size"), choices=("auto",), positive=True),
    "epochs": KeySpec(float, ("num_train_epochs", "num_epochs"), choices=("auto",), positive=True),
    "rate": KeySpec(float, ("learning_rate", "lr"), positive=True),
    "warmup_steps": KeySpec(int, ("num_warmup_steps", "warmup"), choices=("auto",)),
    "rank": KeySpec(int, ("galore_rank",)),
    "scale": KeySpec(float, ("galore_scale",), positive=True),
    "refresh": KeySpec(int, ("update_proj_gap", "projection_update_interval"), positive=True),
    "basis": KeySpec(str, ("projection_method",), choices=("gram", "svd")),
    "beta1": KeySpec(float, ("adam_beta1",), maximum=0.999999),
    "beta2": KeySpec(float, ("adam_beta2",), maximum=0.999999),
    "eps": KeySpec(float, ("adam_epsilon", "epsilon"), positive=True),
    "decay": KeySpec(float, ("weight_decay", "wd")),
    "clip": KeySpec(float, ("max_grad_norm", "grad_clip", "gradient_clip_val"), positive=True),
    "least_area": KeySpec(float, ("min_crop_area", "min_area"), positive=True, maximum=1),
    "mirror": KeySpec(bool, ("horizontal_flip", "hflip", "flip")),
    "hand_over": KeySpec(str, ("checkpoint_selection", "load_best_model_at_end"), choices=("best", "last")),
    "seed": KeySpec(int, ("random_seed",)),
    "margin": KeySpec(float, ("ranking_margin",)),
    "kl": KeySpec(float, ("kl_loss_weight", "kl_weight")),
    "caption": KeySpec(float, ("caption_loss_weight",), stored_with="caption"),
    "caption_bonus": KeySpec(float, ("bonus",), maximum=_MAX_LOGIT_SHIFT, stored_with="caption"),
    "caption_penalty": KeySpec(float, ("penalty",), maximum=_MAX_LOGIT_SHIFT, stored_with="caption"),
    "presence": KeySpec(float, ("presence_loss_weight", "yes_no"), stored_with="presence"),
    "caption_unlikelihood": KeySpec(float, ("unlikelihood",), stored_with="caption"),
    "caption_synonyms": KeySpec(bool, ("synonyms",), stored_with="caption"),
    "caption_prompts": KeySpec(str, ("prompts",), choices=("mixed", "detailed"), stored_with="caption"),
    "caption_tokens": KeySpec(
        int, ("max_new_tokens",), positive=True, maximum=_MAX_CAPTION_TOKENS, stored_with="caption"
    ),
}
_KEYS_BY_STANDARD_TERM = {term: key for key, spec in RECIPE_KEYS.items() for term in spec.standard_terms}
_BUILT_IN_LOSS_KEYS = ("guide", "contrastive", "sigmoid", "anchor", "kl", "caption", "presence")
# A loss key shares a namespace with these in a recipe file, the run identity and the metrics file.
_RESERVED_KEYS = (
    *RECIPE_KEYS,
    *("extends", "extra_losses"),
    *("base", "data", "steps", "use", "bits", "tiles"),
    *("step", "gradient_norm", "images_per_s", "validation", "token_cosine"),
    *("wrong_mentions", "right_mentions", "original_wrong_mentions", "original_right_mentions"),
)


@dataclass(frozen=True)
class Recipe:
    """The loss weights and optimizer settings of a run. docs/hyperparameters.md explains each key.

    Attributes:
        contrastive: Weight of the contrastive loss on mask-pooled patches.
        sigmoid: Weight of the sigmoid loss on mask-pooled patches.
        anchor: Weight of the cosine distance to the reference features.
        guide: Weight of the loss that ranks present above absent classes through the frozen host.
        masks: Whether a sample has `all` masks of its image, or `one`.
        supervise: The embedding that the mask losses score: the pooled `sequence`, the `class` token, or `both`.
        tune_text: Whether the text encoder is trainable.
        blocks: The number of trainable blocks, or `all`. None lets the planner choose.
        batch: The global batch size. None lets the planner choose.
        epochs: The number of epochs. None lets the planner choose.
        rate: The peak learning rate.
        warmup_steps: The length of the linear warm-up. None means a twentieth of the steps.
        rank: GaLore's projection rank. 0 trains at full rank.
        scale: GaLore's update scale.
        refresh: The number of steps between projection updates.
        basis: How the projection is computed: `gram` or `svd`.
        beta1: Adam's first-moment decay.
        beta2: Adam's second-moment decay.
        eps: Adam's epsilon.
        decay: The weight decay.
        clip: The maximum gradient norm.
        least_area: The minimum area of a random crop, as a fraction of the uncropped view.
        mirror: Whether images are flipped horizontally in alternate epochs.
        hand_over: Whether the `best` or the `last` checkpoint is exported.
        seed: The seed of the sample order and the augmentation.
        margin: The margin of the `guide` loss, in nats.
        kl: Weight of the KL divergence of the host's first-token distribution.
        caption: Weight of the KL divergence along a sampled caption, to the original host's shifted distribution.
        caption_bonus: The increase in the logits of present classes that the caption has not yet named, in nats.
        caption_penalty: The decrease in the logits of absent classes, in nats.
        presence: Weight of the binary cross-entropy on yes/no questions about classes.
        caption_unlikelihood: Weight, within the caption loss, of the unlikelihood of naming an absent class.
        caption_synonyms: Whether everyday synonyms of common class names count as those names in the caption loss.
        caption_prompts: Whether captions are sampled for `mixed` prompts, or only for those that get `detailed` ones.
        caption_tokens: The maximum length of a sampled caption.
        extra_losses: Weights of losses added with `register_loss`, by key. In a YAML file and in `from_dict`, these
            keys are at the top level.

    Raises:
        ConfigError: If a value is out of range, or the enabled losses are not a valid combination.
    """

    contrastive: float = 0.0
    sigmoid: float = 0.0
    anchor: float = 0.0
    guide: float = 0.0
    masks: str = "all"
    supervise: str = "sequence"
    tune_text: bool = False
    blocks: int | str | None = None
    batch: int | None = None
    epochs: float | None = None
    rate: float = 4e-4
    warmup_steps: int | None = None
    rank: int = 128
    scale: float = 0.25
    refresh: int = 50
    basis: str = "gram"
    beta1: float = 0.9
    beta2: float = 0.98
    eps: float = 1e-6
    decay: float = 0.05
    clip: float = 5.0
    least_area: float = 1.0
    mirror: bool = True
    hand_over: str = "best"
    seed: int = 0
    margin: float = 0.0
    kl: float = 0.0
    caption: float = 0.0
    caption_bonus: float = 1.5
    caption_penalty: float = 4.0
    presence: float = 0.0
    caption_unlikelihood: float = 0.0
    caption_synonyms: bool = False
    caption_prompts: str = "mixed"
    caption_tokens: int = 64
    extra_losses: Mapping[str, float] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        for key, spec in RECIPE_KEYS.items():
            object.__setattr__(self, key, _parse_value(key, spec, getattr(self, key)))
        object.__setattr__(self, "extra_losses", _parse_extra_losses(self.extra_losses))
        if not self.requirements.labels:
            raise ConfigError(
                "A recipe needs a loss to learn from, not only regularizers: set the weight of one that uses labels, "
                "such as `contrastive`, `sigmoid` or `guide`, above 0."
            )
        if self.kl and not (self.guide or self.caption or self.presence):
            raise ConfigError(
                f"`kl` is {self.kl:g}, but needs the `guide`, `caption` or `presence` loss. Set one of them above 0, "
                "or `kl` to 0."
            )
        if self.tune_text and not self.requirements.text_encoder:
            raise ConfigError(
                "`tune_text` needs a loss that uses the text encoder. Set `contrastive` or `sigmoid` above 0."
            )

    @property
    def requirements(self) -> LossRequirements:
        """The union of the enabled losses' requirements."""
        return get_loss_requirements(self.loss_weights)

    @property
    def loss_weights(self) -> dict[str, float]:
        """The weight of each enabled loss, by its key."""
        weights = {**{key: getattr(self, key) for key in _BUILT_IN_LOSS_KEYS}, **self.extra_losses}
        return {key: weight for key, weight in weights.items() if weight}

    @classmethod
    def get_defaults(cls, loss_keys: Collection[str] = ()) -> dict[str, Any]:
        """Return the default of each built-in key that `to_dict` returns if the losses in `loss_keys` are enabled."""
        return {key: getattr(cls, key) for key, spec in RECIPE_KEYS.items() if spec.stored_with in (None, *loss_keys)}

    def to_dict(self) -> dict[str, Any]:
        """Return the built-in keys, then each enabled extra loss, as recipe files and tower files store them."""
        return {**{key: getattr(self, key) for key in self.get_defaults(self.loss_weights)}, **self.extra_losses}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Recipe:
        """Build a recipe from built-in keys and the keys of registered losses. Missing keys take their defaults.

        Raises:
            ConfigError: If a key is unknown or a value is invalid.
        """
        settings, extra_losses = {}, _parse_extra_losses(values.get("extra_losses", {}))
        extra_loss_keys = _list_extra_loss_keys()
        for key, value in values.items():
            if key in RECIPE_KEYS:
                settings[key] = value
            elif key in extra_loss_keys:
                extra_losses[key] = value
            elif key != "extra_losses":
                raise ConfigError(_describe_unknown_key(key))
        return cls(**settings, extra_losses=extra_losses)

    @classmethod
    def load(cls, name: PathLike | Mapping[str, Any]) -> Recipe:
        """Load a built-in recipe, a YAML file or a dict.

        Args:
            name: The name of a built-in recipe, a path, or a dict with the content of a file. Its `extends` key may
                name a built-in recipe, whose values replace the defaults.

        Raises:
            ConfigError: If there is no such recipe, a key is unknown or a value is invalid.
            DataError: If the file is not a YAML mapping.
        """
        if isinstance(name, Mapping):
            return cls._from_settings(name)
        if not isinstance(name, (str, os.PathLike)):
            raise ConfigError(f"`recipe` must be a name, a path, a dict or a `Recipe`, but is a {type(name).__name__}.")
        built_in_paths = _find_built_in_recipes()
        path = built_in_paths.get(os.fspath(name), Path(name))
        if not path.is_file():
            raise ConfigError(f"The recipe {name} is neither a file nor one of {', '.join(built_in_paths)}.")
        settings = read_yaml(path)
        try:
            return cls._from_settings(settings)
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from error

    def with_overrides(self, overrides: Mapping[str, Any]) -> Recipe:
        """Return a copy with the result of `parse_overrides`. Raises `ConfigError` if the combination is invalid."""
        values = {key: getattr(self, key) for key in RECIPE_KEYS}
        return self.from_dict({**values, **self.extra_losses, **overrides})

    @classmethod
    def _from_settings(cls, settings: Mapping[str, Any]) -> Recipe:
        values = {_normalize_key(key): value for key, value in settings.items()}
        parent_name = values.pop("extends", None)
        if parent_name is None:
            return cls.from_dict(values)
        parent_name = str(parent_name).strip().lower()
        built_in_paths = _find_built_in_recipes()
        if parent_name not in built_in_paths:
            raise ConfigError(f"`extends` must be one of {', '.join(built_in_paths)}, not {parent_name!r}.")
        return cls.load(parent_name).with_overrides(values)


def parse_overrides(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of `--set` by their normalized keys, each validated on its own.

    Raises:
        ConfigError: If a key is unknown or repeated, or a value is invalid.
    """
    if not isinstance(overrides, Mapping):
        raise ConfigError(f"`overrides` must map recipe keys to values, but is a {type(overrides).__name__}.")
    specs = {**dict.fromkeys(_list_extra_loss_keys(), KeySpec(float)), **RECIPE_KEYS}
    values: dict[str, Any] = {}
    for original_key, value in overrides.items():
        key = _normalize_key(original_key)
        try:
            if key == "extends":
                raise ConfigError("Name the recipe to start from with --recipe.")
            if key not in specs:
                raise ConfigError(_describe_unknown_key(key))
            if key in values:
                raise ConfigError(f"`{key}` is set more than once. Set it once.")
            values[key] = _parse_value(key, specs[key], value)
        except ConfigError as error:
            raise ConfigError(f"--set {original_key}: {error}") from error
    return values


def _find_built_in_recipes() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in RECIPE_DIRECTORY.glob("*.yaml")))


def _normalize_key(key: object) -> str:
    return str(key).strip().lower().replace("-", "_").replace(" ", "_")


def _list_extra_loss_keys() -> list[str]:
    return [key for key in list_loss_names() if key not in RECIPE_KEYS]


def _describe_unknown_key(key: str) -> str:
    known_keys = ["extends", *RECIPE_KEYS, *_list_extra_loss_keys()]
    if key in _KEYS_BY_STANDARD_TERM:
        matches = [key]
    else:
        matches = get_close_matches(key, known_keys, n=1) or get_close_matches(key, _KEYS_BY_STANDARD_TERM, 1, 0.8)
    if matches:
        return f"There is no setting {key!r}. Did you mean {_KEYS_BY_STANDARD_TERM.get(matches[0], matches[0])}?"
    return f"There is no setting {key!r}. The settings and registered losses are: {', '.join(known_keys)}."


def _parse_extra_losses(weights: object) -> dict[str, float]:
    """Validate `weights` and drop those of 0, so that a disabled loss does not change the run identity."""
    if not isinstance(weights, Mapping):
        raise ConfigError(f"`extra_losses` must map loss keys to weights, not {weights!r}.")
    parsed_weights = {}
    for key in sorted(weights, key=str):
        if key in _RESERVED_KEYS:
            raise ConfigError(
                f"The key {key!r} is reserved, so an extra loss cannot have it. Pass a built-in setting as a keyword "
                "of `Recipe`, or register the loss under another key."
            )
        if key not in list_loss_names():
            raise ConfigError(f"`extra_losses` has {key!r}, which is not registered. Call `register_loss` first.")
        parsed_weights[key] = _parse_value(key, KeySpec(float), weights[key])
    return {key: weight for key, weight in parsed_weights.items() if weight}


def _parse_value(key: str, spec: KeySpec, value: Any) -> Any:
    """Return `value` as `spec.value_type` or one of `spec.choices`, or raise `ConfigError`."""
    choice = value.strip().lower() if isinstance(value, str) else value
    if "auto" in spec.choices and choice in (None, "auto"):
        return None
    if choice in spec.choices:
        return choice
    if spec.value_type is str:
        raise ConfigError(f"`{key}` must be one of {', '.join(spec.choices)}, not {value!r}.")
    if spec.value_type is bool:
        if not isinstance(value, bool):
            raise ConfigError(f"`{key}` must be true or false, not {value!r}.")
        return value
    return _parse_number(key, spec, value)


def _parse_number(key: str, spec: KeySpec, value: Any) -> float:
    try:
        number = float(str(value))  # YAML parses 4e-6 as a string.
    except ValueError:
        number = math.nan
    is_in_range = 0 <= number <= spec.maximum and not (spec.positive and number == 0)
    if is_in_range and (spec.value_type is float or number.is_integer()):
        return spec.value_type(number)
    expected = "an integer" if spec.value_type is int else "a number"
    expected += " above 0" if spec.positive else " of at least 0"
    if spec.maximum < _UNBOUNDED:
        expected += f" and at most {spec.maximum:g}"
    raise ConfigError(f"`{key}` must be {' or '.join([expected, *spec.choices])}, not {value!r}.")
