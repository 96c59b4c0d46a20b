"""Resuming the checkpoints that release 0.1.0 wrote through DeepSpeed and FSDP."""

import os
import pickle

import numpy as np
import pytest
import torch
from torch.torch_version import TorchVersion

from eagle_swap.errors import ConfigError, DataError
from eagle_swap.retrain import retrain_llava
from eagle_swap.retrain.checkpointing import open_checkpoint
from helpers.released_retraining import RELEASED_LOSSES, extract_released_run

PARAMETER_NAME = "model.multi_modal_projector.linear_1.weight"
RANK_1_FILE = "global_step3/zero_pp_rank_1_mp_rank_00_optim_states.pt"
# LoRA's dropout repeats only on the same number of processes. The tests of `accelerate launch` resume these two.
TWO_PROCESS_RUNS = ("lora-zero3", "lora-fsdp2")


def extract_checkpoint(name, directory):
    extract_released_run(name, directory)
    return directory / "out.checkpoints" / "checkpoint-3"


def read_projector(checkpoint_path):
    return open_checkpoint(checkpoint_path, {}).read_parameter(PARAMETER_NAME, torch.Size([8, 8]))


@pytest.mark.parametrize("name", [name for name in RELEASED_LOSSES if name not in TWO_PROCESS_RUNS])
def test_retrain_llava_resumes_sharded_checkpoint_to_the_uninterrupted_losses(tmp_path, capsys, name):
    result = retrain_llava(**extract_released_run(name, tmp_path))
    assert "checkpoint-3" in capsys.readouterr().err
    assert result.losses == pytest.approx(RELEASED_LOSSES[name], abs=3e-3 if "bf16" in name else 2e-5)


@pytest.mark.parametrize(
    ("name", "file_name", "message"),
    [
        ("all-zero3", RANK_1_FILE, "neither zero_pp_rank_1"),
        ("all-fsdp1", "pytorch_model_fsdp.bin", r"pytorch_model_fsdp\.bin"),
        ("all-fsdp2", "optimizer_0/__1_0.distcp", r"__1_0\.distcp"),
    ],
)
def test_open_checkpoint_names_a_missing_file(tmp_path, name, file_name, message):
    checkpoint_path = extract_checkpoint(name, tmp_path)
    (checkpoint_path / file_name).unlink()
    with pytest.raises(DataError, match=f"{message}.*previous checkpoint"):
        read_projector(checkpoint_path)


@pytest.mark.parametrize(
    ("file_name", "message"),
    [("global_step3/offloaded_tensors", "NVMe"), ("pytorch_model_fsdp_rank0.bin", "LOCAL_STATE_DICT")],
)
def test_open_checkpoint_names_an_unsupported_layout(tmp_path, file_name, message):
    checkpoint_path = extract_checkpoint("all-zero3", tmp_path)
    (checkpoint_path / file_name).touch()
    with pytest.raises(DataError, match=message):
        read_projector(checkpoint_path)


def test_open_checkpoint_rejects_a_partition_outside_the_allow_list(tmp_path):
    checkpoint_path = extract_checkpoint("all-zero2", tmp_path)
    torch.save({"optimizer_state_dict": np.savetxt}, checkpoint_path / RANK_1_FILE)
    with pytest.raises(DataError, match=r"rank_1.*numpy\.savetxt"):
        read_projector(checkpoint_path)


def test_open_checkpoint_calls_no_function_of_fsdp_metadata(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    checkpoint_path = extract_checkpoint("all-fsdp2", tmp_path)
    (checkpoint_path / "optimizer_0" / ".metadata").write_bytes(pickle.dumps(DirectoryCreator()))
    with pytest.raises(DataError, match="Cannot resume"):
        read_projector(checkpoint_path)
    assert not (tmp_path / "created").exists()


def test_open_checkpoint_names_the_required_torch_version(tmp_path, monkeypatch):
    checkpoint_path = extract_checkpoint("all-zero2", tmp_path)
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.5.1"))
    with pytest.raises(ConfigError, match=r"needs torch 2\.6 or later"):
        read_projector(checkpoint_path)
