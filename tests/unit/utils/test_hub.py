from collections import Counter

import pytest
import torch

from eagle_swap import swap_on_disk
from eagle_swap.errors import DataError
from eagle_swap.tower import convert_tower, open_tower
from eagle_swap.utils import logger, open_repository
from helpers.hosts import load_model
from helpers.mock_hub import serve_hub
from helpers.towers import find_differing_keys, hash_files, write_tuned_tower

HUB_ID = "mock/llava"


class CountingHub:
    """Serves one directory as `HUB_ID`, and counts the bytes that it sends of each file."""

    def __init__(self, mock_hub, directory):
        self.sent_bytes = Counter()
        self.supports_ranges = True
        self.edit_range = bytes
        self._mock_hub = mock_hub
        self._handle_request, mock_hub.handle_request = mock_hub.handle_request, self.handle_request
        self.serve_directory(directory)

    def serve_directory(self, directory):
        self.directory = directory
        self._mock_hub.add_repository(HUB_ID, {path.name: path.read_bytes() for path in directory.iterdir()})

    def handle_request(self, method, path, headers, body):
        status, content, headers = self._handle_request(method, path, headers if self.supports_ranges else {}, body)
        if method == "GET" and "/resolve/" in path:
            content = self.edit_range(content) if status == 206 else content
            self.sent_bytes[path.rpartition("/")[2]] += len(content)
        return status, content, headers


@pytest.fixture
def hub(get_model_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(logger, "propagate", True)
    with serve_hub(monkeypatch, tmp_path / "cache") as mock_hub:
        yield CountingHub(mock_hub, get_model_directory("llava"))


def get_file_sizes(directory):
    return {path.name: path.stat().st_size for path in directory.iterdir()}


@pytest.mark.parametrize("weight_format", ["safetensors", "pickle", "shards"])
def test_swap_from_the_hub_downloads_each_byte_once(hub, get_tuned_tower_path, tmp_path, caplog, weight_format):
    model, directory = load_model(hub.directory), tmp_path / "source"
    model.save_pretrained(directory, max_shard_size="60KB" if weight_format == "shards" else "1GB")
    if weight_format == "pickle":
        (directory / "model.safetensors").unlink()
        torch.save(model.state_dict(), directory / "pytorch_model.bin")
    hub.serve_directory(directory)

    result = swap_on_disk(HUB_ID, get_tuned_tower_path("llava"), tmp_path / "remote")
    assert hub.sent_bytes == get_file_sizes(directory)
    assert "Downloading the tower of mock/llava" in caplog.text
    assert result.download_bytes <= sum(hub.sent_bytes.values())
    assert hash_files(open_repository(HUB_ID).root) == hash_files(directory)
    swap_on_disk(directory, get_tuned_tower_path("llava"), tmp_path / "local")
    assert not find_differing_keys(*(load_model(tmp_path / name).state_dict() for name in ("remote", "local")))

    assert swap_on_disk(HUB_ID, get_tuned_tower_path("llava"), tmp_path / "again").download_bytes == 0
    assert hub.sent_bytes == get_file_sizes(directory)


def test_dry_run_downloads_only_the_tower_once_and_announces_it(hub, get_tuned_tower_path, tmp_path, caplog):
    assert swap_on_disk(HUB_ID, get_tuned_tower_path("llava"), dry_run=True).report.changed
    tower_bytes = sum(tensor.nbytes for tensor in open_tower(hub.directory).weights.values())
    header_bytes = int.from_bytes((hub.directory / "model.safetensors").read_bytes()[:8], "little")
    assert tower_bytes <= hub.sent_bytes["model.safetensors"] <= tower_bytes + header_bytes + 3 * 4096
    assert "Downloading the tower of mock/llava" in caplog.text
    assert not list((tmp_path / "cache").rglob("*.safetensors"))


def test_swap_downloads_each_byte_once_when_the_server_ignores_ranges(hub, get_tuned_tower_path, tmp_path):
    hub.supports_ranges = False
    swap_on_disk(HUB_ID, get_tuned_tower_path("llava"), tmp_path / "swapped")
    assert hub.sent_bytes == get_file_sizes(hub.directory)


@pytest.mark.parametrize("edit_range", [lambda content: bytes(len(content)), lambda content: content[:-1]])
def test_download_files_raises_and_caches_nothing_when_a_range_is_corrupt(hub, edit_range):
    repository = open_repository(HUB_ID)
    with repository.open("model.safetensors") as stream:
        stream.read(10_000)
    hub.edit_range = edit_range
    with pytest.raises(DataError, match="cannot be downloaded"):
        repository.download_files(["model.safetensors"])
    assert len(list((repository.root.parents[1] / "blobs").iterdir())) == 1  # config.json


def test_convert_reads_the_parent_of_a_delta_from_the_hub(hub, tmp_path):
    tower_path = write_tuned_tower(hub.directory, tmp_path / "tower.pt", parent=HUB_ID)
    convert_tower(tower_path, "delta", tmp_path / "delta.pt")
    assert not hub.sent_bytes
    convert_tower(tmp_path / "delta.pt", "tower", tmp_path / "restored.pt")
    assert not find_differing_keys(*(dict(open_tower(path).weights) for path in (tower_path, tmp_path / "restored.pt")))
    assert hub.sent_bytes["model.safetensors"] < get_file_sizes(hub.directory)["model.safetensors"]


def test_download_succeeds_when_the_etag_timeout_exceeds_the_range_of_poll(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    assert open_repository(HUB_ID).get_local_path("model.safetensors").is_file()
