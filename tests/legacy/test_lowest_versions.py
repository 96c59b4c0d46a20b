"""The commands on the lowest versions of Python, torch and the other dependencies that the package declares."""

import ast
import json
import os
import pkgutil
import re
import subprocess
import sys
from contextlib import suppress
from importlib import import_module, metadata
from pathlib import Path

import pytest
from click.testing import CliRunner

import eagle_swap
from eagle_swap.cli import main
from eagle_swap.errors import ConfigError
from eagle_swap.runtime import DeviceConfig
from eagle_swap.tower import open_tower
from helpers.cli import run_command
from helpers.original_hosts import has_tower, load_llava
from helpers.tiny_models import write_coco, write_pope

# The versions of core.txt.
CORE_DIRECTORY = Path(sys.prefix) / "core"
PACKAGE_DIRECTORY = Path(eagle_swap.__path__[0])
pytestmark = pytest.mark.filterwarnings("ignore")


def import_modules():
    """Yield the package's modules, except those that import a part of a newer library and so are imported lazily."""
    for module_info in pkgutil.walk_packages([str(PACKAGE_DIRECTORY)], "eagle_swap."):
        if module_info.name not in ("eagle_swap.__main__", "eagle_swap.utils.compat"):
            with suppress(ImportError):
                yield import_module(module_info.name)


def run_json_command(*arguments):
    """Click 7 mixes standard error into the output, so the object is what follows the progress lines."""
    output = run_command(*arguments, "--json").output
    return json.loads(output[re.search(r"^\{", output, re.MULTILINE).start() :])


def test_environment_has_lowest_declared_versions():
    def parse_minor_version(version):
        return re.match(r"\d+\.\d+", version)[0]

    requirements = [text.split(">=") for text in metadata.requires("eagle-swap") if ";" not in text]
    search_path = [str(CORE_DIRECTORY), *sys.path]
    for name, floor in requirements:
        version = next(iter(metadata.distributions(name=name, path=search_path))).version
        assert (name, parse_minor_version(version)) == (name, parse_minor_version(floor))
    assert metadata.metadata("eagle-swap")["Requires-Python"] == ">={}.{}".format(*sys.version_info)


def test_modules_use_only_attributes_that_torch_has():
    """Covers the code for GPUs, which no test here runs. Only `compat` may name a newer attribute."""
    missing_names = set()
    for module in import_modules():
        if module.__name__.startswith("eagle_swap.retrain."):  # its transformers backend needs a recent torch
            continue
        for node in ast.walk(ast.parse(Path(module.__file__).read_text(encoding="utf-8"))):
            name = ast.unparse(node) if isinstance(node, ast.Attribute) else ""
            if re.fullmatch(r"torch(\.\w+)+", name):
                try:
                    pkgutil.resolve_name(name)
                except (AttributeError, ImportError):
                    missing_names.add(f"{module.__name__}: {name}")
    assert not missing_names


def test_every_command_prints_help():
    def check_help(command, *names):
        assert "Usage:" in run_command(*names, "--help").output
        for name, subcommand in getattr(command, "commands", {}).items():
            check_help(subcommand, *names, name)

    check_help(main)


@pytest.mark.parametrize(("host", "precision"), [("llava", "fp32"), ("llava", "bf16"), ("lavis", "fp32")])
def test_train_swap_and_eval_commands_run_on_original_host(request, tmp_path, host, precision):
    model = request.getfixturevalue(f"{host}_root") / {"llava": "llava", "lavis": "blip2.yaml"}[host]
    data_path = write_coco(tmp_path, 9)
    recipe_path = tmp_path / "recipe.yaml"
    recipe_path.write_text("extends: guided\nrank: 4\nrate: 0.01\n")
    options = ["--data", data_path, "--recipe", recipe_path, "--steps", 2, "--precision", precision]

    # A random host learns nothing, so the tower may be rejected, but the last step is exported either way.
    result = CliRunner().invoke(main, map(str, ["train", "--base", model, "--out", tmp_path / "t.pt", *options]))
    tower_path = tmp_path / "t.last.pt"
    assert tower_path.exists(), (result.output, result.exception)
    assert open_tower(tower_path).provenance.guide

    swap = run_json_command("--model", model, "--vit", tower_path, "--out", tmp_path / "swapped", "--force")
    assert swap["changed"] > 0
    (tmp_path / "other").mkdir()
    questions_path = write_pope(write_coco(tmp_path / "other", 2, seed=1))
    evaluation = run_json_command(
        *("eval", "pope", "--model", model, "--vit", tower_path, "--questions", questions_path),
        *("--images", tmp_path / "other" / "images", "--out", tmp_path / "report", "--max-new-tokens", 2),
    )
    assert evaluation["before"] and evaluation["after"] and (tmp_path / "report" / "report.html").exists()


def test_swap_runs_without_transformers_on_lowest_hub_and_safetensors(llava_root, tmp_path):
    program = (
        "import sys; sys.modules.update(transformers=None, timm=None); from eagle_swap.cli import main\n"
        "import safetensors; assert safetensors.__version__ == '0.3.0'; main()"
    )
    arguments = ["--model", llava_root / "llava", "--vit", llava_root / "eagle.pt", "--out", tmp_path / "out"]
    search_path = os.pathsep.join([str(CORE_DIRECTORY), str(PACKAGE_DIRECTORY.parent)])
    subprocess.run(
        [sys.executable, "-c", program, *arguments], check=True, env={**os.environ, "PYTHONPATH": search_path}
    )
    assert has_tower(load_llava(tmp_path / "out"), llava_root / "eagle.pt")


def test_device_config_rejects_fp16_on_cpu_without_its_kernels():
    with pytest.raises(ConfigError, match="does not run on a CPU"):
        DeviceConfig.from_options("cpu", "fp16")
