"""The generic runner, against `generate` and `forward` of the transformers models on their processors' output."""

from functools import cache, partial

import pytest
import torch

from eagle_swap.adapters import EncodedImages, GenericRunner, UnsupportedModelError, create_runner
from eagle_swap.adapters.runner import PACKED_MODEL_TYPES
from eagle_swap.errors import ConfigError
from eagle_swap.inference import InferenceConfig, InferenceEngine
from helpers import generic_hosts
from helpers.hosts import BUILDERS, GENERIC_HOSTS, UNLISTED_HOSTS, get_tower, prepare_chat_inputs
from helpers.runners import create_fractal_image

# The first two images can be encoded in one batch. The others differ in tile count and in native resolution.
IMAGES = [create_fractal_image(size, index) for index, size in enumerate([(90, 30), (90, 30), (20, 20), (40, 70)])]
LONG_QUESTION = "Is there a teddy bear in the image?\nAnswer the question using a single word or phrase."
PROMPTS = [["cat?", LONG_QUESTION, "What is here?"], ["dog?"], [LONG_QUESTION, "bus"], ["What is here?"]]
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}
GEMMA2_CONFIG = {"model_type": "gemma2", "sliding_window": 12, "query_pre_attn_scalar": 8}
HOSTS = {
    **GENERIC_HOSTS,
    **UNLISTED_HOSTS,
    "qwen3_5": generic_hosts.build_qwen3_5,
    "vipllava": generic_hosts.build_vipllava,
    "paligemma2": partial(generic_hosts.build_paligemma, **GEMMA2_CONFIG, final_logit_softcapping=1.5),
    "internvl-qwen3": partial(generic_hosts.build_internvl, model_type="qwen3", head_dim=8),
    "internvl-granite": partial(generic_hosts.build_internvl, model_type="granite"),
}
UNPACKED_HOSTS = ("lfm2_vl", "qwen3_5", "internvl-granite")


class UnpackedRunner(GenericRunner):
    """Takes the code path of a host whose decoder is not known to support prefix packing."""

    supports_prefix_packing = False


@cache
def get_runner(host):
    if host.endswith("-unpacked"):
        return UnpackedRunner(*HOSTS[host.removesuffix("-unpacked")]())
    return create_runner(*HOSTS[host]())


def encode_images(runner, images=IMAGES):
    return runner.encode_images([runner.preprocess_image(image, split_tiles=True) for image in images])


def generate_reference(runner, image, question, **options):
    inputs = prepare_chat_inputs(runner.processor, image, question)
    outputs = runner.model.generate(
        **inputs, max_new_tokens=6, return_dict_in_generate=True, output_logits=True, **options
    )
    token_ids = outputs.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    return tuple(token_id for token_id in token_ids if token_id not in runner.eos_token_ids), outputs.logits


def compute_reference_log_probs(runner, image, question, response_ids):
    """Return the distribution before each of `response_ids`, from one call of the model."""
    inputs = prepare_chat_inputs(runner.processor, image, question, response_ids)
    return runner.model(**inputs).logits[0, -len(response_ids) - 1 : -1].log_softmax(dim=-1)


@pytest.mark.parametrize("host", [*HOSTS, "qwen3_vl-unpacked", "gemma3-unpacked"])
def test_generate_equals_transformers_with_mixed_images_and_lengths(host):
    runner = get_runner(host)
    references = [
        generate_reference(runner, image, question) for image, row in zip(IMAGES, PROMPTS) for question in row
    ]
    yes_ids, no_ids = (runner.tokenizer.convert_tokens_to_ids(tokens) for tokens in (["yes", "Yes"], ["no", "No"]))
    assert len({token_ids for token_ids, _ in references}) > 1

    outputs = InferenceEngine(runner, InferenceConfig(max_new_tokens=6)).generate(encode_images(runner), PROMPTS)

    assert [output.token_ids for output in outputs] == [token_ids for token_ids, _ in references]
    for output, (token_ids, logits) in zip(outputs, references):
        margin = logits[0][0, yes_ids].logsumexp(0) - logits[0][0, no_ids].logsumexp(0)
        gaps = [step_logits[0].sort().values.diff()[-1].item() for step_logits in logits[: len(token_ids)]]
        assert (output.margin, output.confidence) == pytest.approx((margin.item(), min(gaps, default=None)), abs=1e-4)


def test_prefix_packing_is_used_for_exactly_the_tested_language_models():
    runners = {host: get_runner(host) for host in HOSTS}
    packed_types = {runner.language_config.model_type for runner in runners.values() if runner.supports_prefix_packing}
    assert packed_types == set(PACKED_MODEL_TYPES)
    assert tuple(host for host, runner in runners.items() if not runner.supports_prefix_packing) == UNPACKED_HOSTS


@pytest.mark.parametrize(("host", "prefix_count"), [("qwen3_vl", 1), ("gemma3", 1), ("paligemma", 3)])
def test_generate_runs_image_tokens_once_unless_they_attend_to_the_question(host, prefix_count):
    runner = get_runner(host)
    encoded, token_counts = encode_images(runner, IMAGES[:1]), []
    hook = runner.decoder.norm.register_forward_hook(
        lambda _, inputs, __: token_counts.append(inputs[0][..., 0].numel())
    )
    with hook:
        InferenceEngine(runner, InferenceConfig(max_new_tokens=1)).generate(encoded, [["cat?"] * 3])
    question_length = len(runner.tokenize_suffix("cat?"))
    assert token_counts == [prefix_count * len(encoded.images[0].prefix_ids) + 3 * question_length]


@pytest.mark.parametrize("host", [*HOSTS, "qwen3_vl-unpacked"])
def test_compute_log_probs_equals_forward_in_value_and_tower_gradient(host):
    runner = get_runner(host)
    images, questions = IMAGES[2:], ["What is here?", LONG_QUESTION]
    prefix_ids, continuations = [12], [[[30, 31, 32], [7], [40, 8]], [[9], [10]]]
    weight = next(parameter for parameter in get_tower(runner.model).parameters() if parameter.ndim > 1)
    weight.requires_grad_()
    expected = torch.stack(
        [
            compute_reference_log_probs(runner, image, question, prefix_ids + ids)[1:][range(len(ids)), ids].sum()
            for image, question, row in zip(images, questions, continuations)
            for ids in row
        ]
    )

    actual = InferenceEngine(runner).compute_log_probs(
        encode_images(runner, images),
        questions,
        [list(map(torch.tensor, row)) for row in continuations],
        response_prefix_ids=torch.tensor(prefix_ids),
    )

    gradient, expected_gradient = (
        torch.autograd.grad(value.sum(), weight)[0] for value in (torch.cat(actual), expected)
    )
    weight.requires_grad_(False)
    torch.testing.assert_close(torch.cat(actual), expected, **TOLERANCE)
    assert expected_gradient.any()
    torch.testing.assert_close(gradient, expected_gradient, **TOLERANCE)


@pytest.mark.parametrize("host", ["qwen2_5_vl", "paligemma2", "lfm2_vl"])
def test_compute_first_token_log_probs_equals_forward(host):
    runner = get_runner(host)
    expected = [
        compute_reference_log_probs(runner, image, question, [7])
        for image, row in zip(IMAGES, PROMPTS)
        for question in row
    ]
    actual = InferenceEngine(runner).compute_first_token_log_probs(encode_images(runner), PROMPTS)
    torch.testing.assert_close(actual, torch.cat(expected), **TOLERANCE)


@pytest.mark.parametrize("host", ["qwen2_vl", "llavanext"])
def test_generate_applies_generation_config_with_host_decoding(host):
    runner = create_runner(*HOSTS[host]())
    runner.model.generation_config.update(repetition_penalty=1.5, num_beams=2)
    engine = InferenceEngine(runner, InferenceConfig(decoding="host", max_new_tokens=6))
    outputs = engine.generate(encode_images(runner), [["cat?"]] * len(IMAGES))
    assert [output.token_ids for output in outputs] == [
        generate_reference(runner, image, "cat?")[0] for image in IMAGES
    ]


def test_encode_images_returns_each_block_that_qwen3_vl_reads_with_a_gradient():
    runner = get_runner("qwen3_vl")
    encoded = encode_images(runner, IMAGES[:1])
    hidden_states = encoded.hidden_states[0].requires_grad_()
    engine = InferenceEngine(runner)

    engine.compute_log_probs(EncodedImages(encoded.images, [hidden_states]), ["cat?"], [[torch.tensor([7])]])[
        0
    ].backward()

    assert runner.vision_blocks.feature_indices == (0, 2, 3)
    assert hidden_states.shape == (1, encoded.images[0].model_inputs["image_grid_thw"].prod(), 3 * 24)
    assert all(gradient.any() for gradient in hidden_states.grad.chunk(3, dim=-1))


@pytest.mark.parametrize("tiles", [True, False])
def test_generic_runner_equals_dedicated_runner(tiles):
    runners = [create_runner(*BUILDERS["smolvlm2"]()), GenericRunner(*BUILDERS["smolvlm2"]())]
    encoded = [
        runner.encode_images([runner.preprocess_image(image, split_tiles=tiles) for image in IMAGES])
        for runner in runners
    ]
    torch.testing.assert_close(encoded[1].hidden_states, encoded[0].hidden_states)
    torch.testing.assert_close(*(runner.project_features(features) for runner, features in zip(runners, encoded)))


def test_create_runner_leaves_host_unchanged_in_inference_mode():
    model, processor = BUILDERS["gemma3"]()
    config = model.config.to_dict()
    with torch.inference_mode():
        InferenceEngine(runner := create_runner(model, processor)).generate(encode_images(runner), PROMPTS)
    assert model.config.to_dict() == config
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("host", ["paligemma", "lfm2_vl"])
def test_sample_responses_does_not_depend_on_batching(host):
    runner = get_runner(host)
    config, encoded = InferenceConfig(max_new_tokens=4), encode_images(runner)
    batched, unbatched = (
        InferenceEngine(runner, config, token_budget=budget).sample_responses(encoded, ["cat?"] * 4, range(4), 1.0)
        for budget in (None, 1)
    )
    assert [output.token_ids for output in batched] == [output.token_ids for output in unbatched]
    assert batched[0].token_ids != batched[1].token_ids


def test_generate_raises_when_features_lack_an_inner_block():
    runner = get_runner("vipllava")
    encoded = encode_images(runner, IMAGES[:1])
    last_block_features = EncodedImages(encoded.images, [encoded.hidden_states[0][..., -32:]])
    with pytest.raises(ConfigError, match=r"vision blocks \[0, 1\], but the features have shape \(17, 32\)"):
        InferenceEngine(runner).generate(last_block_features, [["cat?"]])


def test_generate_raises_when_question_contains_image_token():
    runner = get_runner("gemma3")
    with pytest.raises(ConfigError, match="Leave <start_of_image> out"):
        InferenceEngine(runner).generate(encode_images(runner, IMAGES[:1]), [["<start_of_image> cat?"]])


@pytest.mark.parametrize(
    ("chat_template", "reason"),
    [
        (None, "its processor has no chat template"),
        ("{{ messages[0].content[1].text }}", "its chat template must write <image> once, not 0 times"),
        ("{{ messages[0].content[1].text }} <image> Assistant:", "a prompt must be the image followed by the question"),
        ("{{ raise_exception('text only') }}", "a trial run failed: .*text only"),
    ],
)
def test_create_runner_names_what_the_chat_template_lacks(chat_template, reason):
    model, processor = BUILDERS["mistral3"]()
    processor.chat_template = chat_template
    with pytest.raises(UnsupportedModelError, match=f"cannot prompt Mistral3ForConditionalGeneration: {reason}"):
        create_runner(model, processor)


def test_create_runner_raises_when_no_gradient_reaches_the_tower():
    model, processor = BUILDERS["mistral3"]()
    model.model.multi_modal_projector.register_forward_hook(lambda _module, _inputs, output: output.detach())
    with pytest.raises(UnsupportedModelError, match="no gradient flows from its language model to its vision blocks"):
        create_runner(model, processor)
