"""`push`, with the real huggingface_hub client and a mock of the Hub on loopback."""

import base64
import json
import re
import shlex
import shutil
import textwrap
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from huggingface_hub import ModelCard, snapshot_download
from safetensors.torch import save_file
from transformers import AutoProcessor

import eagle_swap
from eagle_swap.errors import ConfigError, DataError, IncompatibleTowerError, OutputError
from eagle_swap.swap import push_to_hub, swap_on_disk
from eagle_swap.tower import convert_tower, open_tower
from helpers.cli import run_command, run_json_command
from helpers.hosts import load_model
from helpers.mock_hub import serve_hub
from helpers.towers import find_differing_keys, hash_files, make_training_record, write_tuned_tower

REPO_ID = "lab/eagle"
THUMBNAILS = np.random.default_rng(0).integers(256, size=(3, 184), dtype=np.uint8)
RELEASED_DIRECTORY = Path(__file__).parents[1] / "released" / "format-1"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with serve_hub(monkeypatch, tmp_path / "hub-cache") as mock_hub:
        yield mock_hub


@pytest.fixture
def private_directory(get_model_directory, tmp_path):
    """Has `host` and its `eagle.pt`. Every name that must not be uploaded contains `secret`."""
    directory = tmp_path / "secret-project"
    host = shutil.copytree(get_model_directory("llava"), directory / "host")
    (host / "README.md").write_text("---\nlicense: llama2\npipeline_tag: image-text-to-text\n---\nA secret note.\n")
    config = json.loads((host / "config.json").read_text())
    (host / "config.json").write_text(json.dumps({**config, "_name_or_path": str(host), "log": f"{directory}/log"}))
    training = make_training_record(data="secret.json", classes=["secret class", "cat"])
    training["validation"].update(examples=[{"photos": ["secret.jpg"]}], classes={"secret class": {}})
    training["acceptance"] = {"verdict": "better", "summary": "Fine.", "tasks": {"presence": training["validation"]}}
    write_tuned_tower(
        host,
        directory / "eagle.pt",
        guided=True,
        training=training,
        trained_on=frozenset({"secret-patient/123", "coco:202401011230"}),
        validated_on=frozenset({"secret-visit/9"}),
        trained_hashes=THUMBNAILS[:2],
        validated_hashes=THUMBNAILS[2:],
    )
    return directory


def write_source(kind, directory):
    """Return a path of that kind which holds the tower of `directory`."""
    host, tower, output_path = directory / "host", directory / "eagle.pt", directory / "output"
    if kind == "swapped":
        swap_on_disk(host, tower, output_path)
        for name in ("secret.jpg", "trainer_state.json", ".env", "runs/config.json", "training_args.bin"):
            (output_path / name).parent.mkdir(exist_ok=True)
            (output_path / name).write_text('{"secret": 1}')
    elif kind == "patched":
        model = load_model(host)
        eagle_swap.patch(model, tower)
        model.save_pretrained(output_path)
    elif kind != "tower":
        layout, suffix = kind.split()
        output_path = output_path.with_suffix(suffix.removesuffix("directory"))
        convert_tower(tower, layout, output_path)
    return tower if kind == "tower" else output_path


def collect_sent_bytes(hub):
    """Return all requests and files, with the decoded content of any base64 text in them."""
    chunks = [path.encode() + body for _, path, body in hub.requests] + [*hub.repositories[REPO_ID].files.values()]
    encoded = (text for chunk in chunks for text in re.findall(rb'"((?:[\w+/]{4}){20,}[\w+/=]{4})"', chunk))
    return b"\n".join([*chunks, *map(base64.b64decode, encoded)])


def read_card(hub):
    return ModelCard(hub.repositories[REPO_ID].files["README.md"].decode())


def list_code_blocks(card):
    return [textwrap.dedent(block) for block in re.findall(r"(?:^    .*\n)+", card.text, re.MULTILINE)]


@pytest.mark.parametrize(
    "kind",
    ["tower", "delta .safetensors", "timm .pt", "timm .safetensors", "transformers directory", "swapped", "patched"],
)
def test_push_sends_no_image_record_or_local_name_by_default(hub, private_directory, kind):
    source = write_source(kind, private_directory)
    hashes = hash_files(private_directory)
    result = push_to_hub(source, REPO_ID)
    sent = collect_sent_bytes(hub)
    name_digest = open_tower(private_directory / "eagle.pt").provenance.guide.name_digest
    for private_text in ("secret", "202401011230", name_digest, str(private_directory.parent)):
        assert private_text.encode() not in sent
    assert not any(thumbnail.tobytes() in sent for thumbnail in THUMBNAILS)
    assert result.private and hub.repositories[REPO_ID].private and hash_files(private_directory) == hashes
    card = read_card(hub)
    assert card.data.license == "llama2" and "verdict: **better**" in card.text
    assert "2 images, with masks of 2 classes" in card.text
    actual, name = open_tower(REPO_ID), "blocks.0.mlp.fc1.weight"
    assert actual.weights[name].equal(open_tower(private_directory / "eagle.pt").weights[name])
    assert actual.provenance.verdict == "better" and actual.is_delta == kind.startswith("delta")


def test_push_keeps_image_records_when_requested(hub, private_directory):
    run_command("push", private_directory / "eagle.pt", REPO_ID, "--image-records")
    provenance = open_tower(REPO_ID).provenance
    assert "secret-patient/123" in provenance.trained_on and np.array_equal(provenance.trained_hashes, THUMBNAILS[:2])


def test_tower_card_instructions_swap_the_tower_into_its_hub_host(hub, get_model_directory, tmp_path):
    host = get_model_directory("idefics3")
    files = {path.name: path.read_bytes() for path in host.iterdir()}
    hub.add_repository("org/host", {**files, "README.md": b"---\nlicense: other\nlicense_name: org-terms\n---\n"})
    training = make_training_record(accepted=False)
    tower = write_tuned_tower("org/host", tmp_path / "eagle.pt", guided=True, training=training)
    with pytest.raises(IncompatibleTowerError, match="rejected"):
        push_to_hub(tower, REPO_ID)
    push_to_hub(tower, REPO_ID, force=True)
    card = read_card(hub)
    assert (card.data.base_model, card.data.license, card.data.license_name) == ("org/host", "other", "org-terms")
    command, code = list_code_blocks(card)
    swapped = run_json_command(*shlex.split(command)[1:])
    assert swapped["tiles"] is False and "rejected" in card.text
    variables = {"model": load_model(host), "processor": AutoProcessor.from_pretrained(host)}
    exec(code, variables)
    assert not find_differing_keys(variables["model"].state_dict(), load_model(swapped["out"]).state_dict())
    assert variables["processor"].image_processor.do_image_splitting is False


def test_pushed_peft_model_loads_its_own_tower_and_not_that_of_its_base(hub, private_directory):
    adapter = peft.get_peft_model(load_model(private_directory / "host"), peft.LoraConfig(target_modules=["o_proj"]))
    adapter.save_pretrained(private_directory / "adapter")
    source = swap_on_disk(private_directory / "adapter", private_directory / "eagle.pt", "swapped").out
    push_to_hub(source, REPO_ID, license="mit")
    variables = {}
    exec(list_code_blocks(read_card(hub))[0], variables)
    assert not find_differing_keys(variables["model"].state_dict(), load_model(source).state_dict())


def test_model_card_instructions_load_the_swapped_model(hub, private_directory):
    source = write_source("swapped", private_directory)
    result = push_to_hub(source, REPO_ID)
    assert {"secret.jpg", "runs/config.json", "README.original.md"} <= set(result.skipped)
    card, variables = read_card(hub), {}
    exec(list_code_blocks(card)[0], variables)
    assert not find_differing_keys(variables["model"].state_dict(), load_model(source).state_dict())
    assert card.data.pipeline_tag == "image-text-to-text" and variables["processor"].tokenizer


def test_push_omits_other_entries_of_a_third_party_checkpoint(hub, private_directory, tmp_path):
    weights = open_tower(private_directory / "eagle.pt").weights
    torch.save({"model": dict(weights), "data_path": "/home/secret", "secret": torch.ones(1)}, tmp_path / "run.pt")
    push_to_hub(tmp_path / "run.pt", REPO_ID)
    assert b"secret" not in collect_sent_bytes(hub) and "no verdict" in read_card(hub).text
    assert not find_differing_keys(dict(open_tower(REPO_ID).weights), dict(weights))


def test_push_uploads_a_released_tower(hub):
    push_to_hub(RELEASED_DIRECTORY / "tower.pt", REPO_ID, license="mit")
    expected, actual = open_tower(RELEASED_DIRECTORY / "tower.pt"), open_tower(REPO_ID)
    assert not find_differing_keys(dict(actual.weights), dict(expected.weights))
    assert actual.provenance.accepted == expected.provenance.accepted and not actual.provenance.trained_on


def test_push_sends_no_file_to_an_existing_public_repository_by_default(hub, private_directory):
    hub.add_repository(REPO_ID, {})
    with pytest.raises(OutputError, match="is public"):
        push_to_hub(private_directory / "eagle.pt", REPO_ID, replace=True)
    assert [path for method, path, _ in hub.requests if method != "GET"] == ["/api/repos/create"]
    assert not push_to_hub(private_directory / "eagle.pt", REPO_ID, public=True).private


def test_push_replaces_existing_files_only_when_requested(hub, private_directory):
    hub.add_repository(REPO_ID, {".gitattributes": b"", "pytorch_model.bin": b"old"}, private=True)
    with pytest.raises(OutputError, match="pytorch_model"):
        push_to_hub(private_directory / "eagle.pt", REPO_ID)
    assert push_to_hub(private_directory / "eagle.pt", REPO_ID, replace=True, public=True).private
    assert set(hub.repositories[REPO_ID].files) == {".gitattributes", "README.md", "model.safetensors"}


@pytest.mark.parametrize("failing_path", ["/repos/create", "/commit/"])
def test_push_succeeds_when_repeated_after_a_failure(hub, private_directory, failing_path):
    hub.failing_path = failing_path
    assert "hf auth login" in run_command("push", private_directory / "eagle.pt", REPO_ID, exit_code=1).output
    hub.failing_path = ""
    assert "which is private" in run_command("push", private_directory / "eagle.pt", REPO_ID).output


def test_push_makes_no_request_for_invalid_input_or_a_dry_run(hub, private_directory):
    tower = private_directory / "eagle.pt"
    assert "model.safetensors" in run_json_command("push", tower, REPO_ID, "--dry-run")["files"]
    with pytest.raises(ConfigError, match="OWNER/NAME"):
        push_to_hub(tower, "eagle")
    with pytest.raises(DataError, match="no such file"):
        push_to_hub("missing.pt", REPO_ID)
    with pytest.raises(DataError, match="no record of a swap"):
        push_to_hub(private_directory / "host", REPO_ID)
    (private_directory / "host" / "README.md").unlink()
    with pytest.raises(ConfigError, match="--license"):
        push_to_hub(tower, REPO_ID, public=True)
    assert not hub.requests


def test_original_llava_card_instructions_restore_the_swapped_tower(hub, private_directory, tmp_path):
    host, parent = private_directory / "llava", private_directory / "parent"
    convert_tower(private_directory / "host", "transformers", parent)
    host.mkdir()
    save_file({"model.mm_projector.weight": torch.ones(2, 16)}, host / "model.safetensors")
    (host / "config.json").write_text(json.dumps({"mm_vision_tower": str(parent)}))
    tower = write_tuned_tower(host, private_directory / "llava.pt", trained_on=frozenset({"secret/1"}))
    push_to_hub(swap_on_disk(host, tower, private_directory / "output").out, REPO_ID)
    assert not re.search(rb"secret|" + re.escape(str(tmp_path).encode()), collect_sent_bytes(hub))
    commands, code = list_code_blocks(read_card(hub))
    download, relink = map(shlex.split, commands.splitlines())
    assert download[:4] == ["hf", "download", REPO_ID, "--local-dir"] and f"model({download[4]!r}, None" in code
    snapshot_download(REPO_ID, local_dir=download[4])
    tower_directory = run_json_command(*relink[1:])["mm_vision_tower"]
    name = "blocks.0.mlp.fc1.weight"
    assert torch.allclose(open_tower(tower_directory).weights[name].float(), open_tower(tower).weights[name], atol=1e-3)
