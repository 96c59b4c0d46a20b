"""Reads and validates a suite file (docs/tables.md). Opens no model, tower or benchmark."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple, Union

from ..errors import ConfigError, DataError, EagleError
from ..model_catalog import MODELS
from ..utils import PathLike, format_missing_tower_remedy, read_yaml

SuiteInput = Union[PathLike, Mapping[str, Any]]

_TEXT = ("text", (str,))
_INTEGER = ("an integer", (int,))
_FLAG = ("true or false", (bool,))
# A benchmark may override these options of a host.
_GENERATION_OPTIONS = {"prompt_template": _TEXT, "decoding": _TEXT, "max_new_tokens": _INTEGER}
_HOST_OPTIONS: dict[str, tuple[str, tuple[type, ...]]] = {
    **_GENERATION_OPTIONS,
    "tiles": _FLAG,
    "blend": ("a number or a list of numbers", (int, float)),
    "force": _FLAG,
    "codebase": _TEXT,
    "model_base": _TEXT,
    "bits": _INTEGER,
    "precision": _TEXT,
}
_SECTIONS = ("hosts", "towers", "benchmarks")


class TowerEntry(NamedTuple):
    """A named tower. Several `locations` are the seeds of one training configuration."""

    name: str
    locations: list[str]


class HostEntry(NamedTuple):
    """A host, the towers to compare on it, and those options of `evaluate_pope` that the suite sets for it."""

    name: str
    model: str
    towers: list[TowerEntry]
    options: dict[str, Any]


class BenchmarkEntry(NamedTuple):
    """`benchmark`, `options` and `limit` are arguments of `build_task`. `generation_options` override a host's."""

    name: str
    benchmark: str
    options: dict[str, Any]
    limit: int | None
    generation_options: dict[str, Any]


class SuiteConfig(NamedTuple):
    """A suite. The paths in its benchmarks' options are relative to `base_directory`."""

    hosts: list[HostEntry]
    benchmarks: list[BenchmarkEntry]
    base_directory: Path


def read_suite_config(suite: SuiteInput) -> SuiteConfig:
    """Read a YAML file, or a mapping with the same content whose paths are relative to the working directory.

    Raises:
        ConfigError: If a key is unknown or missing, a value has the wrong type, or a name repeats.
        DataError: If the file is not a YAML mapping.
    """
    if isinstance(suite, Mapping):
        return _parse_suite(suite, Path())
    if not isinstance(suite, (str, os.PathLike)):
        raise ConfigError(f"`suite` must be the path of a YAML file or a mapping, not {repr(suite)[:80]}.")
    path = Path(suite).expanduser()
    content = read_yaml(path)
    with prefix_errors(str(path)):
        return _parse_suite(content, path.parent)


@contextmanager
def prefix_errors(location: str) -> Iterator[None]:
    """Put `location`, a part of the suite, before the message of any `EagleError`."""
    try:
        yield
    except EagleError as error:
        error.args = (f"{location}: {error}",)
        raise


def resolve_location(location: str, base_directory: Path, *, is_tower: bool = False) -> str:
    """Return a model or tower of a suite as a path if it exists, and unchanged if it can be a short name or a Hub id.

    Raises:
        DataError: If it is neither.
    """
    path = base_directory / os.path.expanduser(location)
    if os.path.exists(path) or os.path.exists(str(path).rpartition("#")[0]):
        return str(path)
    is_remote_name = location.lower() in MODELS or (location.count("/") == 1 and not os.path.exists(path.parent))
    if is_remote_name and not os.path.exists(location):
        return location
    remedy = format_missing_tower_remedy(str(path)) if is_tower else "`eagle-swap models` lists the short names."
    raise DataError(f"{path}: there is no such file or directory. Paths are relative to the suite file. {remedy}")


def _parse_suite(content: Mapping[str, Any], base_directory: Path) -> SuiteConfig:
    values = _normalize_keys(content, "the suite", [*_SECTIONS, "limit", *_HOST_OPTIONS])
    for section in ("hosts", "benchmarks"):
        if not values.get(section):
            raise ConfigError(f"`{section}` is missing or empty. Add at least one entry to it.")
    towers = _parse_towers(values.get("towers"), "`towers`")
    defaults = _parse_options(values, _HOST_OPTIONS, "the suite")
    hosts = [_parse_host(name, entry, towers, defaults) for name, entry in _list_entries(values["hosts"])]
    limit = _parse_options(values, {"limit": _INTEGER}, "the suite").get("limit")
    benchmarks = [_parse_benchmark(name, entry, limit) for name, entry in _list_entries(values["benchmarks"])]
    _check_unique_names((host.name for host in hosts), "`hosts`")
    _check_unique_names((benchmark.name for benchmark in benchmarks), "`benchmarks`")
    if unused_names := [tower.name for tower in towers if not any(tower in host.towers for host in hosts)]:
        raise ConfigError(f"No host lists the tower {unused_names[0]!r}. Add it to a host's `towers`, or remove it.")
    return SuiteConfig(hosts, benchmarks, base_directory)


def _list_entries(section: object) -> list[tuple[str | None, Any]]:
    """Return the name, if any, and the value of each entry of a mapping, of a list, or of a single value."""
    if isinstance(section, Mapping):
        return [(str(name).strip(), entry) for name, entry in section.items()]
    if isinstance(section, (list, tuple)):
        return [(None, entry) for entry in section]
    return [] if section is None else [(None, section)]


def _parse_host(name: str | None, entry: object, towers: list[TowerEntry], defaults: Mapping[str, Any]) -> HostEntry:
    location = "an entry of `hosts`" if name is None else f"the host {name!r}"
    if not isinstance(entry, Mapping):
        entry = {"model": entry}
    values = _normalize_keys(entry, location, ["name", "model", "towers", *_HOST_OPTIONS])
    model = _parse_location(values.get("model", name), f"`model` of {location}")
    name = str(values.get("name", name or Path(model).name or model))
    location = f"the host {name!r}"
    if "towers" in values:
        towers = _parse_towers(values["towers"], f"`towers` of {location}", towers)
    own_options = _parse_options(values, _HOST_OPTIONS, location)
    inherited_options = {key: value for key, value in defaults.items() if towers or key != "blend"}
    return HostEntry(name, model, towers, {**inherited_options, **own_options})


def _parse_towers(section: object, location: str, shared_towers: Sequence[TowerEntry] = ()) -> list[TowerEntry]:
    """An unnamed entry is one of `shared_towers`, or else is named by the shortest distinct end of its path."""
    entries = _list_entries(section)
    paths = [_parse_location(entry, f"An entry of {location}") for name, entry in entries if name is None]
    towers = []
    for name, entry in entries:
        if name is None:
            path = _parse_location(entry, location)
            matches = (tower for tower in shared_towers if path == tower.name or [path] == tower.locations)
            towers.append(next(matches, TowerEntry(_shorten_path(path, paths), [path])))
        else:
            values = entry if isinstance(entry, (list, tuple)) and entry else [entry]
            towers.append(TowerEntry(name, [_parse_location(value, f"The tower {name!r}") for value in values]))
    _check_unique_names((tower.name for tower in towers), location)
    return towers


def _shorten_path(path: str, paths: Collection[str]) -> str:
    parts, other_parts = Path(path).parts, [Path(other).parts for other in paths if other != path]
    suffixes = (parts[-count:] for count in range(1, len(parts) + 1))
    unique_suffixes = (end for end in suffixes if all(other[-len(end) :] != end for other in other_parts))
    return "/".join(next(unique_suffixes, parts)) or path


def _parse_benchmark(name: str | None, entry: object, limit: int | None) -> BenchmarkEntry:
    if name is None and isinstance(entry, Mapping) and [isinstance(item, Mapping) for item in entry.values()] == [True]:
        ((name, entry),) = _list_entries(entry)  # `- pope: {...}`
    location = "an entry of `benchmarks`" if name is None else f"the benchmark {name!r}"
    if not isinstance(entry, Mapping):
        raise ConfigError(f"Expected options such as `questions` in {location}, not {repr(entry)[:80]}.")
    values = _normalize_keys(entry, location)
    if "name" in values:
        name = str(values["name"])
    benchmark = _parse_options(values, {"benchmark": _TEXT}, location).get("benchmark", name)
    if benchmark is None:
        raise ConfigError("An entry of `benchmarks` has no `benchmark`. Add it, with a value such as pope.")
    values.update(_parse_options(values, {"photos": _INTEGER}, location))
    reserved_keys = ("name", "benchmark", "limit", *_GENERATION_OPTIONS)
    return BenchmarkEntry(
        name=name or benchmark,
        benchmark=benchmark.lower(),
        options={key: value for key, value in values.items() if key not in reserved_keys},
        limit=_parse_options(values, {"limit": _INTEGER}, location).get("limit", limit),
        generation_options=_parse_options(values, _GENERATION_OPTIONS, location),
    )


def _normalize_keys(values: Mapping[Any, Any], location: str, known_keys: Sequence[str] = ()) -> dict[str, Any]:
    """Return `values` with lower-case keys and without None values. Any key is accepted if `known_keys` is empty."""
    keys = [str(key).strip().lower().replace("-", "_").replace(" ", "_") for key in values]
    for key in keys:
        if keys.count(key) > 1:
            raise ConfigError(f"`{key}` occurs more than once in {location}. Keep one.")
        if known_keys and key not in known_keys:
            matches = get_close_matches(key, known_keys, n=1)
            remedy = f"Did you mean `{matches[0]}`?" if matches else f"The keys are: {', '.join(known_keys)}."
            raise ConfigError(f"There is no key `{key}` in {location}. {remedy}")
    return {key: value for key, value in zip(keys, values.values()) if value is not None}


def _parse_options(
    values: Mapping[str, Any], option_types: Mapping[str, tuple[str, tuple[type, ...]]], location: str
) -> dict[str, Any]:
    """Return the entries of `values` whose keys are in `option_types`, and check their types."""
    options = {key: value for key, value in values.items() if key in option_types}
    for key, value in options.items():
        description, types = option_types[key]
        is_list = key == "blend" and isinstance(value, (list, tuple))
        items = [_parse_quoted_number(item) if int in types else item for item in (value if is_list else [value])]
        if not all(type(item) in types for item in items):
            raise ConfigError(f"`{key}` of {location} must be {description}, not {repr(value)[:80]}.")
        options[key] = items if is_list else items[0]
    return options


def _parse_quoted_number(value: object) -> Any:
    if not isinstance(value, str) or not re.fullmatch(r"\d{1,18}(\.\d+)?", value.strip()):
        return value
    return float(value) if "." in value else int(value)


def _parse_location(value: object, description: str) -> str:
    if not isinstance(value, (str, os.PathLike)) or not str(value).strip():
        raise ConfigError(f"{description} must be a path or a name, not {repr(value)[:80]}.")
    return str(value).strip()


def _check_unique_names(names: Iterable[str], location: str) -> None:
    seen_names = set()
    for name in names:
        if name.casefold() in seen_names:
            raise ConfigError(f"{location} has {name!r} more than once. Give each entry a name of its own.")
        seen_names.add(name.casefold())
