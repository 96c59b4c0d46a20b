"""Retraining tiny models with the transformers backend."""

import json
import os

import pytest
import torch
from PIL import Image
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import AutoProcessor, AutoTokenizer

from eagle_swap import EagleError
from eagle_swap.evaluate import (
    evaluate_pope,
)
from eagle_swap.retrain import retrain_llava
from eagle_swap.retrain.chat_template import IMAGE_TOKEN_INDEX, ConversationTokenizer
from eagle_swap.retrain.conversations import read_conversations
from eagle_swap.tower import open_tower
from helpers import tiny_models
from helpers.cli import run_json_command
from helpers.hosts import load_model
from helpers.llava_fixtures import RECORDS, format_options, write_retrain_inputs
from helpers.towers import copy_state_dict, find_differing_keys
from helpers.training import interrupt_retraining

CPU_OPTIONS = {"device": "cpu", "precision": "fp32"}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return write_retrain_inputs(tmp_path_factory.mktemp("components"))


def load_weights(directory):
    return copy_state_dict(load_model(directory))


def test_retrain_llava_first_loss_matches_transformers_on_padded_batch(inputs, tmp_path):
    result = retrain_llava(
        **inputs, out=tmp_path / "out", **CPU_OPTIONS
    )  # its one step is all warm-up, and changes nothing
    model, processor = load_model(result.out).cpu(), AutoProcessor.from_pretrained(result.out)
    tokenizer, records = (
        ConversationTokenizer(AutoTokenizer.from_pretrained(inputs["language_model"]), 16, 300),
        read_conversations(inputs["data"]),
    )
    ids, labels = (
        torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value)
        for rows, value in zip(zip(*map(tokenizer.encode, records)), (0, -100))
    )
    images = [Image.open(inputs["images"] / record.image) for record in records if record.image]
    pixels = processor.image_processor(images, return_tensors="pt")["pixel_values"]
    ids = ids.masked_fill(ids == IMAGE_TOKEN_INDEX, model.config.image_token_id)
    assert result.losses == pytest.approx([model(ids, pixel_values=pixels, labels=labels).loss.item()], rel=1e-4)
    question = [{"type": "image", "image": images[1]}, {"type": "text", "text": "What colour is it?"}]
    prompt = processor.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
    prompt_ids = processor(images=images[1], text=prompt, return_tensors="pt")["input_ids"][0]
    assert prompt_ids.tolist() == ids[2, : (labels[2] != -100).nonzero()[0, 0]].tolist()
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize("tune", ["all", "lora", "projector"])
def test_retrain_llava_updates_only_trainable_modules_in_bf16(inputs, tmp_path, tune):
    start = retrain_llava(**inputs, out=tmp_path / "start", **CPU_OPTIONS).out
    overrides = {"model": start, "language_model": None, "projector": None} if tune == "projector" else {"tune": tune}
    options = {**inputs, **overrides, **CPU_OPTIONS, "precision": "bf16"}
    result = retrain_llava(**options, out=tmp_path / "out", epochs=6, rate=1e-2, checkpointing=True)
    changed = {
        name.removeprefix("model.").partition(".")[0]
        for name in find_differing_keys(load_weights(start), load_weights(result.out))
    }
    assert changed == {"multi_modal_projector"} | {
        "all": {"language_model", "lm_head"},
        "lora": {"language_model"},
    }.get(tune, set())
    assert result.losses[-1] < result.losses[0] and result.dropped == ({"text only": 1} if tune == "projector" else {})
    assert not find_differing_keys(dict(open_tower(result.out).weights), dict(open_tower(inputs["tower"]).weights))
    questions = tiny_models.write_pope(inputs["images"].parent / "instances0.json")
    assert evaluate_pope(result.out, questions, inputs["images"], max_new_tokens=1).protocol["fit"] == "pad"


def test_retrain_llava_trains_new_projector_on_siglip_with_default_device(inputs, get_model_directory, tmp_path):
    options = format_options(
        {**inputs, "tower": get_model_directory("siglip"), "projector": "new", "tune": "projector", "epochs": 2}
    )
    result = run_json_command("retrain-llava", *options, "--out", tmp_path / "out")
    names = {}
    exec(result["usage"], names)
    assert names["model"].config.vision_config.model_type == "siglip_vision_model" and result["steps"] == 2


@pytest.mark.parametrize("tune", ["all", "lora"])
def test_retrain_llava_resumes_only_with_same_tower_and_data(inputs, tmp_path, capsys, tune):
    options = {**inputs, "tune": tune, "batch": 2, "epochs": 3, "rate": 1e-2, "save_steps": 2, **CPU_OPTIONS}
    uninterrupted = retrain_llava(**options, out=tmp_path / "uninterrupted")
    with pytest.raises(KeyboardInterrupt), interrupt_retraining(step=4):
        retrain_llava(**options, out=tmp_path / "out")
    (tmp_path / "out.checkpoints" / "checkpoint-4").mkdir()  # an incomplete checkpoint
    (tmp_path / "fewer.json").write_text(json.dumps(RECORDS[1:]))
    for name, other in (("tower", inputs["tower"].with_name("tower")), ("data", tmp_path / "fewer.json")):
        with pytest.raises(EagleError, match=f"differs in: {name}"):
            retrain_llava(**{**options, name: other}, out=tmp_path / "out")
    assert retrain_llava(**options, out=tmp_path / "out").losses == pytest.approx(uninterrupted.losses)
    assert "out.checkpoints/checkpoint-2" in capsys.readouterr().err
    assert not find_differing_keys(load_weights(tmp_path / "out"), load_weights(uninterrupted.out))


def test_retrain_llava_repeats_a_failed_export_without_training_again(inputs, tmp_path):
    options = {**inputs, "epochs": 2, "out": tmp_path / "out", **CPU_OPTIONS}
    with (
        register_optimizer_step_pre_hook(lambda *_: (tmp_path / "out").touch()),
        pytest.raises(EagleError, match="exists already"),
    ):
        retrain_llava(**options)
    (tmp_path / "out").unlink()
    path = tmp_path / "out.checkpoints" / "checkpoint-2" / "lm_head.weight.safetensors"
    moved_path = path.rename(tmp_path / "moved")
    with pytest.raises(EagleError, match=r"has no tensor lm_head\.weight"):
        retrain_llava(**options)
    moved_path.rename(path)
    with interrupt_retraining(step=1):
        assert len(retrain_llava(**options).losses) == 2


def test_retrain_llava_saves_no_weights_after_a_gradient_that_is_not_finite(inputs, tmp_path):
    def corrupt_gradient(module, _inputs, output):
        if type(module).__name__ == "LlavaMultiModalProjector":
            output.register_hook(lambda gradient: torch.full_like(gradient, torch.nan))

    with register_module_forward_hook(corrupt_gradient), pytest.raises(EagleError, match="gradient of step 1 is not"):
        retrain_llava(**inputs, out=tmp_path / "out", **CPU_OPTIONS)
    assert not list(tmp_path.rglob("*.safetensors"))
