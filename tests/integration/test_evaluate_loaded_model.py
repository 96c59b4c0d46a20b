"""`evaluate_*` and `side_by_side` on loaded models and on inputs in memory, and limited runs."""

import copy
import json
from importlib import metadata

import pytest
import torch
import transformers
from PIL import Image

import eagle_swap
from eagle_swap.errors import ConfigError, DataError
from eagle_swap.evaluate import evaluate_masks, evaluate_pope, evaluate_vqa, evaluate_zero_shot, side_by_side
from helpers.cli import run_command, run_json_command
from helpers.hosts import load_model

OPTIONS = {"max_new_tokens": 2, "precision": "fp32"}


@pytest.fixture
def images(coco_path):
    return [Image.open(coco_path.parent / "images" / f"s0-{index}.jpg") for index in range(2)]


@pytest.fixture
def questions(images):
    pairs = (("cat", "yes"), ("dog", "no"))
    return [
        {"image": image, "text": f"Is there a {name}?", "label": label} for image in images for name, label in pairs
    ]


def load_in_training_state(directory):
    model, processor = load_model(directory).train(), transformers.AutoProcessor.from_pretrained(directory)
    next(model.children()).eval()
    next(model.parameters()).requires_grad_(False)
    processor.tokenizer.padding_side = "left"
    processor.tokenizer.backend_tokenizer.enable_truncation(900)
    return model, processor


def capture_state(model, processor):
    return {
        "modules": [(module.training, [*module._forward_hooks], sorted(vars(module))) for module in model.modules()],
        "parameters": [(item.requires_grad, item.grad, item.dtype, item.tolist()) for item in model.parameters()],
        "config": model.config.to_dict(),
        "image_processor": copy.deepcopy(processor.image_processor.to_dict()),
        "tokenizer": (processor.tokenizer.padding_side, processor.tokenizer.backend_tokenizer.truncation),
    }


@pytest.mark.parametrize("name", ["llava", "idefics3"])
def test_evaluate_pope_on_loaded_model_matches_directory_and_restores_state(
    name, get_model_directory, get_tuned_tower_path, questions, tmp_path
):
    directory, tower = get_model_directory(name), get_tuned_tower_path(name)
    model, processor = load_in_training_state(directory)
    state = capture_state(model, processor)
    for source, options in ((model, {"processor": processor}), (directory, {})):
        evaluate_pope(source, questions, tower=tower, out=tmp_path / str(len(options)), **options, **OPTIONS)
    for file_name in ("before.jsonl", "after.jsonl", "run.json"):
        assert (tmp_path / "0" / file_name).read_text() == (tmp_path / "1" / file_name).read_text()
    assert capture_state(model, processor) == state


def test_evaluate_vqa_restores_model_and_processor_after_exception(
    get_model_directory, get_tuned_tower_path, questions
):
    model, processor = load_in_training_state(get_model_directory("idefics3"))
    processor.image_processor.do_image_splitting = False
    tower_parameter = next(model.model.vision_model.encoder.parameters())
    original_value = tower_parameter.detach().clone()

    def interrupt_candidate(*_):
        if not torch.equal(tower_parameter, original_value):
            raise KeyboardInterrupt

    handle = model.model.connector.register_forward_hook(interrupt_candidate)
    state = capture_state(model, processor)
    with pytest.raises(KeyboardInterrupt):
        evaluate_vqa(
            model, questions, tower=get_tuned_tower_path("idefics3"), processor=processor, tiles=True, **OPTIONS
        )
    assert capture_state(model, processor) == state
    handle.remove()
    assert not model.model.connector._forward_hooks


def test_side_by_side_compares_patched_model_with_its_original_tower(get_model_directory, get_tuned_tower_path, images):
    directory, tower = get_model_directory("llava"), get_tuned_tower_path("llava")
    model, processor = load_in_training_state(directory)
    prompts = ["What is this?", "Is there a cat?"]
    expected = side_by_side(directory, tower, images[0].filename, prompts, **OPTIONS)
    eagle_swap.patch(model, tower)
    state = capture_state(model, processor)
    answers = side_by_side(model, tower, images[0], prompts, processor=processor, **OPTIONS)
    assert answers == expected and len(answers) == 2 and "is patched" in answers[0].notes[0]
    assert capture_state(model, processor) == state and eagle_swap.last_swap(model).blend == 1


def test_evaluate_masks_on_loaded_clip_matches_directory(get_model_directory, coco_path):
    directory = get_model_directory("clip")
    model, processor = load_in_training_state(directory)
    tower = {name: 1.05 * tensor for name, tensor in model.state_dict().items()}
    state = capture_state(model, processor)
    result = evaluate_masks(model, coco_path, tower, processor=processor, limit=4, precision="fp32")
    expected = evaluate_masks(directory, coco_path, tower, limit=4, precision="fp32")
    assert (result.before, result.after, result.classes) == (expected.before, expected.after, expected.classes)
    assert capture_state(model, processor) == state


def test_evaluate_zero_shot_takes_loaded_host_and_pil_images(get_model_directory, images, tmp_path):
    model, processor = load_in_training_state(get_model_directory("llava"))
    (tmp_path / "templates.txt").write_text("a {}")
    options = {"lender": get_model_directory("clip"), "templates": tmp_path / "templates.txt"}
    result = evaluate_zero_shot(model, {"cat": images[:1], "dog": images[1:]}, processor=processor, **options)
    assert (result.items, set(result.classes), result.protocol["data"]) == (2, {"cat", "dog"}, "in memory")


def test_evaluate_pope_rejects_invalid_loaded_inputs(get_model_directory, questions, images):
    model, processor = load_in_training_state(get_model_directory("llava"))
    for options, expected_message in (
        ({"processor": None}, "needs its loaded processor"),
        ({"processor": processor.tokenizer}, "tokenizer and the image processor"),
        ({"bits": 4}, "already loaded"),
        ({"precision": "bf16"}, "the loaded model is torch.float32"),
        ({"images": images}, "2 entries for 4 questions"),
        ({"questions": ["Is there a cat?"]}, "must be a dictionary"),
    ):
        with pytest.raises(ConfigError, match=expected_message):
            evaluate_pope(model, **{"questions": questions, "processor": processor, **options})
    with pytest.raises(DataError, match="`questions`, record 1, has the label 'maybe'"):
        evaluate_pope(model, [{**questions[0], "label": "maybe"}], {"a.jpg": images[0]}, processor=processor)


def test_eval_pope_marks_limited_run_and_rejects_it_as_start_of_full_run(get_model_directory, coco_path, tmp_path):
    arguments = ["eval", "pope", "--model", get_model_directory("llava"), "--data", coco_path, "--photos", 2]
    arguments += ["--max-new-tokens", 1, "--device", "auto", "--out", tmp_path / "out"]
    result = run_json_command(*arguments, "--limit", 6)
    protocol = json.loads((tmp_path / "out" / "result.json").read_text())["protocol"]
    assert (result["items"], protocol["limit"], protocol["limited_from"]) == (6, 6, 12)
    assert protocol["versions"]["transformers"] == metadata.version("transformers")
    assert protocol["seeds"] == {"resampling": 0} and protocol["revision"] is None
    assert "another --limit" in run_command(*arguments, exit_code=1).output
    files = ["--questions", tmp_path / "out" / "questions.jsonl", "--answers", tmp_path / "out" / "before.jsonl"]
    assert "no answer for question_id" in run_command("score", "pope", *files, exit_code=1).output


def test_evaluate_pope_records_bits_and_rejects_resume_without_them(
    get_model_directory, get_tuned_tower_path, questions, tmp_path
):
    pytest.importorskip("bitsandbytes")
    inputs = get_model_directory("llava"), questions, None, get_tuned_tower_path("llava")
    result = evaluate_pope(*inputs, bits=4, out=tmp_path, **OPTIONS)
    assert result.protocol["bits"] == 4
    margins = [
        json.loads((tmp_path / f"{key}.jsonl").read_text().splitlines()[0])["margin"] for key in ("before", "after")
    ]
    assert margins[0] != margins[1]
    with pytest.raises(ConfigError, match="differs in: model"):
        evaluate_pope(*inputs, out=tmp_path, **OPTIONS)
