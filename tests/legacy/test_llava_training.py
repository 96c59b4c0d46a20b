"""Retraining with LLaVA's train.py, and eagle-swap's trainer against it."""

import json
import os
import shutil
import subprocess
import warnings

import peft
import pytest
import torch
import transformers
from llava import conversation
from llava.mm_utils import process_images, tokenizer_image_token
from llava.model.builder import load_pretrained_model
from llava.train import train as original

from eagle_swap import EagleError
from eagle_swap.retrain import retrain_llava
from eagle_swap.swap import swap_on_disk
from eagle_swap.tower import relink_llava, update_json_file
from helpers.llava_fixtures import (
    MAX_LENGTH,
    RECORDS,
    SPACE_RUN_MERGES,
    VICUNA_GENERATION_CONFIG,
    build_record,
    format_options,
    write_retrain_inputs,
)
from helpers.original_hosts import has_tower, load_llava
from helpers.runners import create_fractal_image, load_fp32_runner
from helpers.towers import write_tuned_tower

pytestmark = pytest.mark.filterwarnings("ignore")


ENCODE_SCRIPT = """
import json, sys
from eagle_swap.retrain.components import open_components
from eagle_swap.retrain.model_builder import load_tokenizer
from eagle_swap.retrain.conversations import read_conversations
from eagle_swap.retrain.chat_template import ConversationTokenizer
for directory in sys.argv[2:]:
    text_tokenizer = load_tokenizer(open_components(directory + "/tuned", directory + "/language", "new", False))
    tokenizer = ConversationTokenizer(text_tokenizer, 1, int(sys.argv[1]))
    print(json.dumps([tokenizer.encode(record) for record in read_conversations(directory + "/records.json")]))
"""
CONVERT_SCRIPT = """
import sys, torch, transformers
from PIL import Image
from eagle_swap.cli import main
image_path, question, *directories = sys.argv[1:]
content = [{"type": "image", "image": Image.open(image_path)}, {"type": "text", "text": question}]
for directory in directories:
    main(["convert", directory, "--to", "llava-hf", "--out", directory + "-hf"], standalone_mode=False)
    model = transformers.AutoModelForImageTextToText.from_pretrained(directory + "-hf", dtype=torch.float32)
    inputs = transformers.AutoProcessor.from_pretrained(directory + "-hf").apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt",
    )
    torch.save([inputs.pixel_values, model(**inputs).logits.detach()], directory + ".pt")
"""


def run_current_python(*arguments):
    """Run Python in the environment that has transformers 5."""
    if not os.environ.get("EAGLE_SWAP_TEST_PYTHON"):
        pytest.skip("EAGLE_SWAP_TEST_PYTHON is not set")
    process = subprocess.run(
        [os.environ["EAGLE_SWAP_TEST_PYTHON"], *map(str, arguments)], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    options = write_retrain_inputs(tmp_path_factory.mktemp("components"))
    (options["language_model"] / "generation_config.json").write_text(json.dumps(VICUNA_GENERATION_CONFIG))
    return options


@pytest.fixture(scope="module")
def retrain_result(inputs, tmp_path_factory):
    """A run with a checkpoint, from a working directory in which another `llava` shadows the package."""
    directory = tmp_path_factory.mktemp("retrained")
    (directory / "llava.py").touch()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        return retrain_llava(**inputs, out=directory / "llava", epochs=3, rate=1e-2, save_steps=2)


@pytest.fixture
def deepspeed(tmp_path, monkeypatch):
    """The two names that train.py imports to save a part of a model. With no sharding it uses neither."""
    directory = tmp_path / "site" / "deepspeed" / "runtime" / "zero"
    directory.mkdir(parents=True)
    (directory / "partition_parameters.py").write_text("ZeroParamStatus = None")
    (directory.parent.parent / "__init__.py").write_text("zero = None")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)


def load_from_snippet(retrain_result):
    names = {"load_on_cpu": lambda *args: load_pretrained_model(*args, device_map="cpu", device="cpu")}
    exec(retrain_result.usage.replace("load_pretrained_model(", "load_on_cpu("), names)
    return names["model"]


def test_conversation_tokenizer_matches_llava_ids_and_labels(tmp_path, monkeypatch):
    monkeypatch.setattr(conversation, "default_conversation", conversation.conv_templates["v1"])
    records = [*RECORDS, build_record(None, "Indent  the code", "if a:\n    at  a\n" + " " * 19 + "the end")]
    input_sets = [
        write_retrain_inputs(tmp_path / str(legacy), legacy, records, SPACE_RUN_MERGES) for legacy in (False, True)
    ]
    lines = run_current_python(
        "-c", ENCODE_SCRIPT, MAX_LENGTH, *(inputs["data"].parent for inputs in input_sets)
    ).splitlines()
    assert len(lines) == len(input_sets)
    for inputs, line in zip(input_sets, lines):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            inputs["language_model"], use_fast=False, model_max_length=MAX_LENGTH
        )
        tokenizer.pad_token = tokenizer.unk_token
        data_arguments = original.DataArguments(is_multimodal=True, image_folder=inputs["images"])
        data_arguments.mm_use_im_start_end = False
        data_arguments.image_processor = transformers.CLIPImageProcessor.from_pretrained(inputs["tower"])
        samples = original.LazySupervisedDataset(inputs["data"], tokenizer, data_arguments)
        for index, actual in enumerate(json.loads(line)):
            assert actual == [samples[index][key][:MAX_LENGTH].tolist() for key in ("input_ids", "labels")]
            assert set(actual[1]) != {-100}


def test_llava_backend_reduces_loss_and_output_loads_tuned_tower(inputs, retrain_result):
    assert (
        retrain_result.codebase == "original"
        and retrain_result.losses[-1] < retrain_result.losses[0]
        and has_tower(load_from_snippet(retrain_result), inputs["tower"])
    )
    with pytest.raises(EagleError, match="finished run"):
        retrain_llava(**inputs, out=retrain_result.out)
    with pytest.raises(EagleError, match="needs deepspeed"):
        retrain_llava(**inputs, out=retrain_result.out.with_name("lora"), tune="lora")


def test_llava_backend_saves_checkpoints_with_generation_config_of_vicuna(inputs, retrain_result, tmp_path):
    with warnings.catch_warnings(), pytest.raises(ValueError, match="generation config instance is invalid"):
        warnings.simplefilter("always")  # transformers detects an invalid config by its warnings
        transformers.GenerationConfig.from_pretrained(inputs["language_model"]).save_pretrained(tmp_path)
    assert list(retrain_result.out.glob("checkpoint-*/generation_config.json"))
    assert json.loads((inputs["language_model"] / "generation_config.json").read_text()) == VICUNA_GENERATION_CONFIG
    assert not [path for path in retrain_result.out.rglob("*") if path.is_symlink()]


def test_transformers_backend_first_loss_matches_llava_backend(inputs, retrain_result, tmp_path):
    options = format_options({**inputs, "out": tmp_path / "out", "precision": "fp32", "device": "cpu"})
    actual = json.loads(run_current_python("-m", "eagle_swap", "retrain-llava", *options, "--json"))
    # LLaVA rounds its tower to fp16, even on a CPU.
    assert actual["codebase"] == "transformers" and actual["losses"][0] == pytest.approx(
        retrain_result.losses[0], rel=5e-4
    )


def write_lora(full_directory, base_directory, output_directory):
    """Write a LoRA with nonzero updates, and the projector of `full_directory`, as train.py does."""
    model = load_llava(full_directory).float()
    model.config.save_pretrained(output_directory)
    lora_config = peft.LoraConfig(target_modules=r".*model\.layers.*(q|down)_proj", init_lora_weights=False)
    model = peft.get_peft_model(model, lora_config)
    model.peft_config["default"].base_model_name_or_path = str(base_directory)
    model.save_pretrained(output_directory)
    projector_state = {name: tensor for name, tensor in model.state_dict().items() if "mm_projector" in name}
    torch.save(projector_state, output_directory / "non_lora_trainables.bin")


def test_convert_gives_logits_of_llava_package(inputs, retrain_result, tmp_path):
    retrained = shutil.copytree(retrain_result.out, tmp_path / "retrained")
    swap_on_disk(retrained, write_tuned_tower(retrained, tmp_path / "tuned.pt", size=0.2), tmp_path / "swapped")
    write_lora(retrained, inputs["language_model"], tmp_path / "lora")
    settings = {"image_aspect_ratio": "square", "mm_vision_select_feature": "cls_patch", "rope_theta": 50.0}
    update_json_file(shutil.copytree(retrained, tmp_path / "cropping") / "config.json", settings)
    names = ["retrained", "swapped", "lora", "cropping"]
    tolerances = {**dict.fromkeys(names, 1e-4), "lora": 2e-2}
    image = create_fractal_image((75, 40))
    image.save(tmp_path / "image.png")
    question = "What is  in the image?"

    run_current_python("-c", CONVERT_SCRIPT, tmp_path / "image.png", question, *(tmp_path / name for name in names))

    prompt = conversation.conv_templates["v1"].copy()
    prompt.append_message("USER", f"<image>\n{question}")
    prompt.append_message("ASSISTANT", None)
    last_logits = []
    for name in names:
        base = str(inputs["language_model"]) if name == "lora" else None
        tokenizer, model, processor, _ = load_pretrained_model(
            str(tmp_path / name), base, f"llava-{name}", device_map="cpu", device="cpu"
        )
        for layer in model.model.layers:  # recomputes the rotary tables, which the loader rounded to fp16
            layer.self_attn.rotary_emb.max_seq_len_cached = 0
        input_ids = tokenizer_image_token(prompt.get_prompt(), tokenizer, return_tensors="pt")[None]
        pixel_values, actual = torch.load(tmp_path / f"{name}.pt")
        # torchvision and Pillow round a resized pixel differently.
        differences = (pixel_values - process_images([image], processor, model.config)).abs()
        assert differences.max() < 1.01 / 255 / min(processor.image_std) and (differences > 1e-5).float().mean() < 0.01
        expected = model.float()(input_ids, images=pixel_values).logits
        # The last logit is that of the added `<image>`. A LoRA is merged with another rounding to fp16.
        torch.testing.assert_close(actual[..., :-1], expected, rtol=0, atol=tolerances[name])
        last_logits.append(expected[0, -1])
    changes = {name: (logits - last_logits[0]).abs().max().item() for name, logits in zip(names, last_logits)}
    assert all(changes[name] > 10 * tolerances[name] for name in names[1:]), changes


def test_llava_backend_uses_new_tower_with_pretrained_model(inputs, retrain_result, tmp_path, deepspeed):
    other = inputs["tower"].with_name("tower")
    options = {**inputs, "tower": other, "language_model": None, "projector": None}
    assert has_tower(load_from_snippet(retrain_llava(**options, model=retrain_result.out, out=tmp_path / "out")), other)
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert has_tower(load_fp32_runner(moved).model.half(), other)
    tower = write_tuned_tower(moved, tmp_path / "tuned.pt")
    swapped = swap_on_disk(moved, tower, tmp_path / "swapped")
    relink_llava(moved)
    assert has_tower(load_llava(moved, moved / "start"), other)
    shutil.rmtree(moved)
    assert has_tower(load_from_snippet(swapped), tower)


def test_llava_backend_resumes_lora_only_with_same_tower_and_data(inputs, tmp_path, deepspeed):
    options = {**inputs, "out": tmp_path / "out", "tune": "lora"}
    retrain_llava(**options, print_command=True)
    (tmp_path / "fewer.json").write_text(json.dumps(RECORDS[1:]))
    for name, other in (("tower", inputs["tower"].with_name("tower")), ("data", tmp_path / "fewer.json")):
        with pytest.raises(EagleError, match=f"differs in: {name}"):
            retrain_llava(**{**options, name: other})
    assert has_tower(load_from_snippet(retrain_llava(**options)), inputs["tower"])


def test_llava_backend_rejects_tokenizer_that_llava_miscounts(tmp_path, monkeypatch):
    merges = ["US", "ER", "USER", "\N{LOWER ONE EIGHTH BLOCK}USER"]
    with pytest.raises(EagleError, match="would mask every label"):
        retrain_llava(**write_retrain_inputs(tmp_path, records=RECORDS[1:2], merges=merges), out=tmp_path / "out")
