"""Runs the README and the tutorial in order, with a tiny SmolVLM and generated datasets on loopback servers."""

import json
import re
import shlex
from pathlib import Path

import pytest
from safetensors.torch import load_file
from transformers import AutoConfig, GenerationConfig

from eagle_swap.demo import pipeline
from eagle_swap.model_catalog import MODELS
from helpers.cli import run_command
from helpers.dataset_server import CHAIR_PATH, POPE_PATH, create_zip, serve_dataset_files
from helpers.manual import CODE_BLOCK_PATTERN, read_page
from helpers.mock_hub import serve_hub
from helpers.tiny_models import CLASSES, write_coco, write_pope
from helpers.towers import find_differing_keys
from helpers.validation_hosts import write_indifferent_host

SETUP_PROGRAMS = {"python3", "pip", "pytest", "source"}
REDUCED_SIZES = {"--steps": "2"}
REDUCED_BATCH_OPTIONS = ["--set", "batch=1"]


@pytest.fixture(scope="module")
def dataset_files(tmp_path_factory):
    """The files of COCO, POPE and CHAIR by URL path. Each split has its own images."""
    files, annotation_paths = {}, {}
    for seed, split in enumerate(["train2017", "val2017", "val2014"]):
        directory = tmp_path_factory.mktemp(split)
        annotation_paths[split] = write_coco(directory, 12, seed=seed)
        files.update({f"/{split}/{path.name}": path.read_bytes() for path in (directory / "images").iterdir()})
    questions = write_pope(annotation_paths.pop("val2014")).read_bytes()
    for prefix in ("seem/aokvqa/aokvqa_pope_seem", "coco/coco_pope"):
        files.update({f"{POPE_PATH}/{prefix}_{name}.json": questions for name in ("adversarial", "popular", "random")})
    members = {f"annotations/instances_{split}.json": path.read_bytes() for split, path in annotation_paths.items()}
    captions = [{"image_id": image_id, "caption": "A scene."} for image_id in range(12)]
    members["annotations/captions_val2017.json"] = json.dumps({"annotations": captions})
    files["/annotations/annotations_trainval2017.zip"] = create_zip(members)
    files[f"{CHAIR_PATH}/synonyms.txt"] = "\n".join(CLASSES).encode()
    return files


@pytest.fixture(scope="module")
def host_directory(get_model_directory, tmp_path_factory):
    """A tiny SmolVLM for which every fourth token ends an answer, since long captions would take most of the time."""
    directory = write_indifferent_host(get_model_directory("idefics3"), tmp_path_factory.mktemp("host"))
    config = GenerationConfig.from_pretrained(directory)
    config.eos_token_id = list(range(2, AutoConfig.from_pretrained(directory).text_config.vocab_size, 4))
    config.save_pretrained(directory)
    return directory


@pytest.fixture
def mirror_url(dataset_files, host_directory, tmp_path_factory, tmp_path, monkeypatch):
    """Serve the datasets, and the tiny host under SmolVLM's Hub id. The working directory is empty."""
    monkeypatch.chdir(tmp_path)
    with serve_hub(monkeypatch, tmp_path_factory.mktemp("hub-cache")) as hub, serve_dataset_files() as server:
        host_files = {path.name: path.read_bytes() for path in host_directory.iterdir()}
        hub.add_repository(MODELS["smolvlm-256m"].transformers, host_files)
        server.files = dataset_files
        yield server.url


def run_shell_block(block, mirror_url):
    for command_line in re.split(r"\n|&&", block.replace("\\\n", " ").strip()):
        program, *arguments = shlex.split(command_line, comments=True)
        if Path(program).name in SETUP_PROGRAMS:
            continue
        assert Path(program).name == "eagle-swap", command_line
        arguments = [REDUCED_SIZES.get(previous, value) for previous, value in zip(["", *arguments], arguments)]
        if arguments[:2] == ["data", "download"]:
            arguments += ["--mirror", mirror_url]
        elif arguments[0] == "train":
            arguments += REDUCED_BATCH_OPTIONS
        run_command(*arguments)


def run_page(page, mirror_url):
    """Run each code block, except `text` blocks, which hold output. Return the variables of the Python blocks."""
    text, variables = read_page(page), {}
    for match in CODE_BLOCK_PATTERN.finditer(text):
        language, block = match.groups()
        if language == "python":
            exec(block, variables)
        elif language == "yaml":
            Path(re.findall(r"`(\S+\.yaml)`", text[: match.start()])[-1]).write_text(block)
        elif language != "text":
            run_shell_block(block, mirror_url)
    return variables


def test_readme_commands_write_report_and_swapped_model(mirror_url, host_directory, monkeypatch):
    monkeypatch.setattr(pipeline, "SCENES", {"train": 2, "val": 2, "test": 2})
    run_page("README.md", mirror_url)
    assert Path("eagle-demo/answers/report.html").exists() and Path("results/report.html").exists()
    assert json.loads(Path("results/result.json").read_text())["verdict"] == "no measurable change"
    original, swapped = (load_file(path / "model.safetensors") for path in (host_directory, Path("smolvlm-eagle")))
    changed_names = find_differing_keys(original, swapped)
    assert changed_names and all("vision_model" in name for name in changed_names)


def test_tutorial_commands_write_suite_result_and_untiled_model(mirror_url):
    variables = run_page("docs/tutorial.md", mirror_url)
    assert json.loads(Path("suite-results/suite.json").read_text())["pending"] == []
    assert variables["processor"].image_processor.do_image_splitting is False


def test_readme_test_command_equals_that_of_ci():
    (command_line,) = [block for _, block in CODE_BLOCK_PATTERN.findall(read_page("README.md")) if "pytest" in block]
    assert f"\n{command_line.strip()} " in read_page(".ci/run")


@pytest.mark.parametrize(
    ("file_pattern", "message_pattern"),
    [("data/{name}", "eagle-swap data label"), ("data/{parity}/{name}", "pass (--use labels)")],
)
def test_train_names_remedy_when_directory_has_no_annotations(file_pattern, message_pattern, mirror_url, dataset_files):
    images = {Path(path).name: content for path, content in dataset_files.items() if path.startswith("/train2017")}
    for index, (name, content) in enumerate(images.items()):
        path = Path(file_pattern.format(name=name, parity=CLASSES[index % 2]))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    arguments = ["train", "--base", "smolvlm-256m", "--data", "data", "--out", "eagle.pt", "--no-tiles", "--dry-run"]
    match = re.search(message_pattern, run_command(*arguments, exit_code=1).stderr)
    assert match
    for options in match.groups():
        assert "2 classes" in run_command(*arguments, *options.split(), *REDUCED_BATCH_OPTIONS).stderr
