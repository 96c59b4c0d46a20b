import json

import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.torch_version import TorchVersion
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from eagle_swap.retrain import retrain_llava
from eagle_swap.retrain.sharding import should_shard
from helpers.released_retraining import RELEASED_LOSSES, extract_released_run


@pytest.mark.parametrize(("device", "expected"), [("cpu", True), ("none", False)])
def test_should_shard_one_process_if_the_deepspeed_config_file_offloads(tmp_path, monkeypatch, device, expected):
    config_path = tmp_path / "deepspeed.json"
    config_path.write_text(json.dumps({"zero_optimization": {"stage": 2, "offload_optimizer": {"device": device}}}))
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_CONFIG_FILE", str(config_path))
    assert should_shard(1) == expected


def test_retrain_llava_offloads_in_one_process_with_uniform_dtypes_for_torch_2_7(tmp_path, monkeypatch):
    options = {**extract_released_run("lora-zero2", tmp_path), "precision": "bf16"}
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE", "cpu")
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.7.1"))
    sharded_dtypes = set()

    def record_dtypes(module, _inputs):
        if isinstance(module, LlamaDecoderLayer):
            sharded_dtypes.update(item.dtype for item in module.parameters() if hasattr(item, "full_tensor"))

    with register_module_forward_pre_hook(record_dtypes):
        result = retrain_llava(**options)

    assert sharded_dtypes == {torch.float32}
    assert result.losses == pytest.approx(RELEASED_LOSSES["lora-zero2"], abs=0.05)
    assert not torch.distributed.is_initialized()
