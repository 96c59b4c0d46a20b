import pytest
import torch
import torch.distributed as distributed

from eagle_swap.errors import ConfigError
from eagle_swap.runtime import DistributedContext, open_runtime
from eagle_swap.runtime.distributed import init_distributed


@pytest.mark.parametrize("item_count", [0, 1, 3, 7])
def test_select_shard_partitions_the_items_in_order(item_count):
    shards = [DistributedContext(rank, 3).select_shard(range(item_count)) for rank in range(3)]
    assert [item for shard in shards for item in shard] == list(range(item_count))
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


def test_open_runtime_rejects_one_gpu_for_several_processes(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ConfigError, match="CUDA_VISIBLE_DEVICES"), open_runtime(device="cuda:1"):
        pass


@pytest.fixture
def mock_two_gpus(monkeypatch):
    """Simulate a launch on two GPUs. The requested process group is replaced by a gloo group of one process."""
    init_process_group = distributed.init_process_group
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    group_options = {"store": distributed.HashStore(), "rank": 0, "world_size": 1}
    monkeypatch.setattr(distributed, "init_process_group", lambda *_, **__: init_process_group("gloo", **group_options))
    yield
    if distributed.is_initialized():
        distributed.destroy_process_group()


def test_init_distributed_destroys_the_gpu_group_after_success(mock_two_gpus):
    with init_distributed(None) as (_, device):
        assert device == "cuda:1" and distributed.is_initialized()
    assert not distributed.is_initialized()


def test_init_distributed_keeps_the_gpu_group_after_an_error(mock_two_gpus):
    """Destroying it would wait for processes that are blocked in a collective."""
    with pytest.raises(ConfigError, match="out of memory"), init_distributed(None):
        raise ConfigError("out of memory")
    assert distributed.is_initialized()


def test_init_distributed_rejects_more_processes_than_gpus(mock_two_gpus, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "2")
    with (
        pytest.raises(ConfigError, match="LOCAL_RANK is 2, but the number of visible GPUs is 2"),
        init_distributed(None),
    ):
        pass
