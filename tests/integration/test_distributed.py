"""Two processes over gloo, started as in the manual, give the weights of one process. Each test is one launch."""

import json
import socket
from dataclasses import replace

import pytest
import torch
import yaml

from eagle_swap.train import Recipe
from helpers.cli import run_command
from helpers.command_sequence import launch_commands
from helpers.hosts import load_model
from helpers.llava_fixtures import RECORDS, format_options, write_retrain_inputs
from helpers.released_retraining import RELEASED_LOSSES, extract_released_run
from helpers.tiny_models import write_coco
from helpers.training import CPU_OPTIONS, QUICK_RECIPE, interrupt_retraining, read_metrics, read_tower_weights
from helpers.validation_hosts import write_indifferent_host

# An odd batch gives the processes unequal shards. Step 4 updates the projections again.
SHARED_SETTINGS = {"rate": 1e-3, "batch": 7, "eps": 1e-3, "refresh": 3, "rank": 4, "hand_over": "last"}
MASK_RECIPE = replace(QUICK_RECIPE, tune_text=True, **SHARED_SETTINGS)
# These losses run the host a different number of times on each process.
HOST_RECIPE = Recipe(guide=1, kl=1, caption=1, presence=1, anchor=1, blocks=1, **{**SHARED_SETTINGS, "batch": 4})
TUNING_MODES = ("all", "lora", "projector")


def write_terse_host(source, directory):
    """Copy a tiny host that passes every tower, and whose answers end early and at different lengths."""
    write_indifferent_host(source, directory)
    eos_token_ids = [token_id for token_id in range(2, 128) if token_id % 5]
    for file_name in ("config.json", "generation_config.json"):
        config = json.loads((directory / file_name).read_text())
        config.get("text_config", config)["eos_token_id"] = eos_token_ids
        (directory / file_name).write_text(json.dumps(config))
    return directory


def assert_same_run(actual_directory, expected_directory):
    directories = actual_directory, expected_directory
    torch.testing.assert_close(*(read_tower_weights(path / "eagle.pt") for path in directories), atol=2e-5, rtol=0)
    actual_records, expected_records = (read_metrics(path / "eagle.metrics.jsonl") for path in directories)
    assert len(actual_records) == len(expected_records)
    for actual, expected in zip(actual_records, expected_records):
        assert actual.pop("validation", {}) == pytest.approx(expected.pop("validation", {}), abs=1e-3)
        assert {**actual, "images_per_s": 0} == pytest.approx({**expected, "images_per_s": 0}, rel=1e-3, abs=1e-5)


def assert_same_model(actual_directory, expected_directory):
    # Adam divides by the gradient's magnitude, so rounding matters where that is nearly zero.
    actual, expected = (load_model(path).state_dict() for path in (actual_directory, expected_directory))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def build_retrain_arguments(inputs, tuning_mode, output_directory, **overrides):
    options = {**inputs, **CPU_OPTIONS, "batch": 2, "per_pass": 1, "epochs": 2, "rate": 1e-3, "save_steps": 2}
    if tuning_mode == "lora":  # the dummy image of a text-only micro-batch would shift the random numbers of dropout
        options["data"] = inputs["data"].with_name("with-images.json")
        options["data"].write_text(json.dumps([record for record in RECORDS if "image" in record]))
    options.update(tune=tuning_mode, out=output_directory, **overrides)
    return ["retrain-llava", "--checkpointing", *format_options(options)]


def test_torchrun_gives_the_weights_of_one_process(get_model_directory, coco_path, tmp_path):
    data_options = {"data": coco_path, "val": write_coco(tmp_path / "val", 3, seed=1)}
    bases = {"clip": get_model_directory("clip")}
    for name in ("llava", "blip2-t5"):
        bases[name] = write_terse_host(get_model_directory(name), tmp_path / f"{name}-host")

    def build_arguments(base_name, output_name, *flags):
        recipe_path = tmp_path / f"{base_name}.yaml"
        recipe = {"clip": MASK_RECIPE, "llava": HOST_RECIPE, "blip2-t5": replace(HOST_RECIPE, caption=0)}[base_name]
        recipe_path.write_text(yaml.safe_dump(recipe.to_dict()))
        options = {"base": bases[base_name], "recipe": recipe_path, "steps": 5 if base_name == "clip" else 2}
        options.update(**data_options, **CPU_OPTIONS, out=tmp_path / output_name / "eagle.pt")
        return ["train", *format_options(options), *flags]

    retrain_inputs = write_retrain_inputs(tmp_path / "components")
    cases = {
        "ddp": {"arguments": build_arguments("clip", "ddp")},
        "ddp-memory": {"arguments": build_arguments("clip", "ddp-memory"), "memory_limit": (1, "backward")},
        "ddp-exhausted": {"arguments": build_arguments("clip", "ddp-resumed"), "memory_limit": (0, "forward")},
        "ddp-resumed": {"arguments": build_arguments("clip", "ddp-resumed")},
        "fsdp": {
            "arguments": build_arguments("llava", "fsdp", "--shard-host"),
            "memory_limit": (1, "backward", "LlamaMLP"),
        },
        "fsdp-t5": {"arguments": build_arguments("blip2-t5", "fsdp-t5", "--shard-host")},
        "retrain": {"arguments": build_retrain_arguments(retrain_inputs, "all", tmp_path / "retrain")},
    }
    results = launch_commands("torch.distributed.run --standalone --nproc-per-node 2", cases, tmp_path)

    for name, process_results in results.items():
        for result in process_results:
            assert (result["exit_code"] != 0) == (name == "ddp-exhausted"), (name, result["stderr"])
            assert result["ddp_calls"] > 0 and bool(result["sharded_modules"]) == name.startswith("fsdp"), name
    for base_name, names in {
        "clip": ["ddp", "ddp-memory", "ddp-resumed"],
        "llava": ["fsdp"],
        "blip2-t5": ["fsdp-t5"],
    }.items():
        run_command(*build_arguments(base_name, base_name))
        for name in names:
            assert_same_run(tmp_path / name, tmp_path / base_name)
    run_command(*build_retrain_arguments(retrain_inputs, "all", tmp_path / "retrain-expected"))
    assert_same_model(tmp_path / "retrain", tmp_path / "retrain-expected")

    assert results["ddp"][0]["pickled_collectives"][1:] == [0] * 4  # the first count includes the set-up
    for name in ("ddp-memory", "fsdp"):
        assert "Repeating the step with a micro-batch size of 1" in results[name][0]["stderr"]
    assert all("Step 1 of 5 is saved" in result["stderr"] for result in results["ddp-exhausted"])


def test_accelerate_with_fsdp_retrains_and_resumes_to_the_weights_of_one_process(tmp_path):
    inputs = write_retrain_inputs(tmp_path / "components")
    cases = {}
    for mode in TUNING_MODES:
        arguments = build_retrain_arguments(inputs, mode, tmp_path / mode)
        cases.update({f"{mode}-start": {"arguments": arguments, "interrupt_step": 3}, mode: {"arguments": arguments}})
    cases["bf16"] = {"arguments": build_retrain_arguments(inputs, "lora", tmp_path / "bf16", precision="bf16")}
    # A checkpoint of one process resumes under sharding, here with the variables of --fsdp_offload_params.
    offload_arguments = build_retrain_arguments(inputs, "all", tmp_path / "offload")
    with interrupt_retraining(step=3):
        run_command(*offload_arguments, exit_code=1)
    cases["offload"] = {"arguments": offload_arguments, "environment": {"FSDP_OFFLOAD_PARAMS": "true"}}
    released_names = ("lora-zero3", "lora-fsdp2")
    for name in released_names:
        cases[name] = {"arguments": ["retrain-llava", *format_options(extract_released_run(name, tmp_path / name))]}
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = (
        "accelerate.commands.launch --use_fsdp --fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP --num_processes 2 "
        f"--main_process_ip 127.0.0.1 --main_process_port {port}"
    )
    results = {name: result for name, (result, _) in launch_commands(launcher, cases, tmp_path).items()}

    assert all(result["sharded_modules"] and not result["ddp_calls"] for result in results.values())
    expected_losses = {}
    for mode in TUNING_MODES:
        output = run_command(*build_retrain_arguments(inputs, mode, tmp_path / f"{mode}-expected"), "--json")
        expected_losses[mode] = json.loads(output.stdout)["losses"]
    for name, mode in {**dict(zip(TUNING_MODES, TUNING_MODES)), "offload": "all"}.items():
        assert results[name]["exit_code"] == 0 and "checkpoint-2" in results[name]["stderr"], results[name]["stderr"]
        assert json.loads(results[name]["stdout"])["losses"] == pytest.approx(expected_losses[mode], rel=1e-4)
        assert_same_model(tmp_path / name, tmp_path / f"{mode}-expected")
    for name in released_names:
        assert "checkpoint-3" in results[name]["stderr"], results[name]["stderr"]
        assert json.loads(results[name]["stdout"])["losses"] == pytest.approx(RELEASED_LOSSES[name], abs=2e-5)
    assert json.loads(results["bf16"]["stdout"])["losses"] == pytest.approx(expected_losses["lora"], rel=0.02)
