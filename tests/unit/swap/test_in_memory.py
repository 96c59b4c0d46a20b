"""`patch`, `unpatch` and `swapped`, on every host of transformers."""

import copy

import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

import eagle_swap
from eagle_swap import EagleError, last_swap, patch, swapped, unpatch
from eagle_swap.adapters import find_host, list_adapters
from eagle_swap.adapters.generic import GenericAdapter
from eagle_swap.checkpoint import LazyStateDict
from eagle_swap.tower import find_tower, open_tower
from helpers.hosts import (
    DEVICE,
    HOSTS,
    PROMPTABLE_HOSTS,
    compute_features,
    generate_reference_answer,
    get_tower,
    load_model,
)
from helpers.towers import copy_state_dict, find_differing_keys, write_tuned_tower

parametrize_hosts = pytest.mark.parametrize("host", HOSTS)


def read_tower_weights(model):
    return dict(find_tower(LazyStateDict.from_tensors("model", dict(get_tower(model).named_parameters()))))


@pytest.fixture
def process_group(tmp_path):
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/group", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@parametrize_hosts
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_patch_changes_only_tower_and_unpatch_is_exact(get_model_directory, get_tuned_tower_path, host, dtype):
    model = load_model(get_model_directory(host), dtype=dtype)
    before = copy_state_dict(model)
    original_features = compute_features(model)
    assert patch(model, get_tuned_tower_path(host)) is model
    changed = find_differing_keys(before, copy_state_dict(model))
    assert changed and all("vision" in name for name in changed)
    assert not find_differing_keys(
        read_tower_weights(model),
        {name: tensor.to(dtype) for name, tensor in open_tower(get_tuned_tower_path(host)).weights.items()},
    )
    assert not torch.allclose(compute_features(model), original_features)
    report = last_swap(model)
    assert report.changed == len(changed) and report.distance == pytest.approx(5, abs=0.5) and report.survives > 99
    assert unpatch(model) is model
    assert not find_differing_keys(before, copy_state_dict(model)) and last_swap(model) is None


@pytest.mark.parametrize("host", PROMPTABLE_HOSTS)
def test_swapped_changes_logits_only_inside_block(get_model_directory, get_tuned_tower_path, host):
    model = load_model(get_model_directory(host))
    processor = AutoProcessor.from_pretrained(get_model_directory(host))
    prompt = find_host(model)[1].runner(model, processor).format_prompt("What is here?")
    image = Image.effect_mandelbrot((40, 30), (-2, -1, 1, 1), 20).convert("RGB")
    before = generate_reference_answer(model, processor, prompt, image)[1]
    with swapped(model, get_tuned_tower_path(host)):
        assert (generate_reference_answer(model, processor, prompt, image)[1] - before).abs().max() > 1e-4
    assert torch.equal(generate_reference_answer(model, processor, prompt, image)[1], before)


@parametrize_hosts
def test_patch_blends_with_original_and_is_exact_at_0_and_1(get_model_directory, get_tuned_tower_path, host):
    model = load_model(get_model_directory(host))
    original = {name: tensor.clone() for name, tensor in read_tower_weights(model).items()}
    tuned = dict(open_tower(get_tuned_tower_path(host)).weights)
    patch(model, get_tuned_tower_path(host, seed=2))
    assert not find_differing_keys(read_tower_weights(patch(model, get_tuned_tower_path(host), blend=0)), original)
    assert not find_differing_keys(read_tower_weights(patch(model, get_tuned_tower_path(host), blend=1)), tuned)
    for name, value in read_tower_weights(patch(model, get_tuned_tower_path(host), blend=0.7)).items():
        torch.testing.assert_close(value, 0.3 * original[name] + 0.7 * tuned[name])
    assert not find_differing_keys(read_tower_weights(unpatch(model)), original)


@pytest.mark.parametrize("blend", [-0.1, 1.5, float("nan"), "0.5"])
def test_patch_raises_when_blend_is_out_of_range(get_model_directory, get_tuned_tower_path, blend):
    with pytest.raises(EagleError, match="from 0 to 1"):
        patch(load_model(get_model_directory("llava")), get_tuned_tower_path("llava"), blend=blend)


def test_swapped_restores_previous_weights_after_exception(get_model_directory, get_tuned_tower_path):
    model = load_model(get_model_directory("llava"))
    original = copy_state_dict(model)
    first = copy_state_dict(patch(model, get_tuned_tower_path("llava")))
    with pytest.raises(KeyError), swapped(model, get_tuned_tower_path("llava", seed=2)):
        assert find_differing_keys(first, copy_state_dict(model))
        raise KeyError
    assert not find_differing_keys(first, copy_state_dict(model))
    assert not find_differing_keys(original, copy_state_dict(unpatch(model)))


def test_patch_rolls_back_when_interrupted(get_model_directory, get_tuned_tower_path, monkeypatch):
    model = load_model(get_model_directory("llava"))
    before = copy_state_dict(model)
    tower_path = get_tuned_tower_path("llava")

    def interrupt(_adapter, host):
        assert find_differing_keys(before, copy_state_dict(host))
        raise KeyboardInterrupt

    monkeypatch.setattr(type(find_host(model)[1]), "persist_tower", interrupt)
    with pytest.raises(KeyboardInterrupt):
        patch(model, tower_path)
    assert not find_differing_keys(before, copy_state_dict(model)) and last_swap(model) is None


def test_unpatch_restores_weights_after_cast_and_deepcopy(get_model_directory, get_tuned_tower_path):
    model = load_model(get_model_directory("llava"))
    expected = copy_state_dict(copy.deepcopy(model).half())
    assert not find_differing_keys(
        expected, copy_state_dict(unpatch(copy.deepcopy(patch(model, get_tuned_tower_path("llava")).half())))
    )


@pytest.mark.parametrize(
    ("family", "host"), [("llava", "llava"), ("blip2", "blip2-t5"), ("instructblip", "instructblip")]
)
def test_family_patch_function_raises_for_other_family(get_model_directory, get_tuned_tower_path, family, host):
    patch_function = getattr(eagle_swap, f"patch_{family}")
    assert last_swap(patch_function(load_model(get_model_directory(host)), get_tuned_tower_path(host))).changed
    with pytest.raises(EagleError, match="idefics3"):
        patch_function(load_model(get_model_directory("idefics3")), get_tuned_tower_path("idefics3"))


@pytest.mark.parametrize("model", [torch.nn.Linear(2, 2), "llava-v1.5-7b", None])
def test_patch_raises_when_model_is_not_host(get_tuned_tower_path, model):
    with pytest.raises(EagleError):
        patch(model, get_tuned_tower_path("llava"))


def test_unpatch_raises_when_model_is_not_patched(get_model_directory):
    with pytest.raises(EagleError, match="not been patched"):
        unpatch(load_model(get_model_directory("llava")))


@pytest.mark.parametrize("wrapper", ["peft", "compile", "ddp"])
def test_patch_supports_wrapped_host(get_model_directory, get_tuned_tower_path, wrapper, process_group):
    expected = compute_features(patch(load_model(get_model_directory("llava")), get_tuned_tower_path("llava")))
    model = load_model(get_model_directory("llava"))
    original = compute_features(model)
    if wrapper == "peft":  # q_proj also matches the tower's layers
        import peft

        wrapped = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    else:
        wrapped = torch.compile(model) if wrapper == "compile" else torch.nn.parallel.DistributedDataParallel(model)
    assert patch(wrapped, get_tuned_tower_path("llava")) is wrapped
    torch.testing.assert_close(compute_features(model), expected)
    unpatch(wrapped)
    torch.testing.assert_close(compute_features(model), original)


def test_patch_raises_when_tower_is_sharded_by_fsdp(get_model_directory, get_tuned_tower_path, process_group):
    from torch.distributed.fsdp import fully_shard

    model = load_model(get_model_directory("llava")).cpu()
    fully_shard(model, mesh=torch.distributed.device_mesh.DeviceMesh.from_group(torch.distributed.group.WORLD, "cpu"))
    with pytest.raises(EagleError, match="sharded"):
        patch(model, get_tuned_tower_path("llava"))


def test_patch_raises_when_tower_is_partitioned_by_zero_3(get_model_directory, get_tuned_tower_path):
    model = load_model(get_model_directory("llava"))
    for index, parameter in enumerate(model.parameters()):
        parameter.ds_id = index
        parameter.data = parameter.data.new_empty(0)
    with pytest.raises(EagleError, match="sharded"):
        patch(model, get_tuned_tower_path("llava"))


@pytest.mark.parametrize("offloaded", ["model.vision_tower", "model.language_model"])
def test_patch_raises_only_when_tower_is_offloaded(get_model_directory, tmp_path, offloaded):
    tower = write_tuned_tower(get_model_directory("llava"), tmp_path / "guided.pt", guided=True)
    device_map = dict.fromkeys(
        ["model.vision_tower", "model.language_model", "model.multi_modal_projector", "lm_head"], DEVICE
    )
    model = load_model(
        get_model_directory("llava"), device_map={**device_map, offloaded: "disk"}, offload_folder=tmp_path / "offload"
    )
    if "vision" in offloaded:
        with pytest.raises(EagleError, match="offloaded"):
            patch(model, tower)
    else:
        torch.testing.assert_close(
            compute_features(patch(model, tower)),
            compute_features(patch(load_model(get_model_directory("llava")), tower)),
        )


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("quantizes_tower", [True, False])
def test_patch_raises_only_when_tower_is_quantized(get_model_directory, tmp_path, bits, quantizes_tower):
    pytest.importorskip("bitsandbytes")
    from transformers import BitsAndBytesConfig

    tower = write_tuned_tower(get_model_directory("llava"), tmp_path / "guided.pt", guided=True)
    skipped_modules = ["lm_head", "model.multi_modal_projector", *([] if quantizes_tower else ["model.vision_tower"])]
    config = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, llm_int8_skip_modules=skipped_modules)
    model = load_model(get_model_directory("llava"), quantization_config=config, device_map=DEVICE)
    assert any(not parameter.is_floating_point() for parameter in model.parameters())
    if quantizes_tower:
        with pytest.raises(EagleError, match="quantized"):
            patch(model, tower)
    else:
        assert last_swap(patch(model, tower)).changed


def test_patch_persists_through_save_pretrained(get_model_directory, get_tuned_tower_path, tmp_path):
    model = patch(load_model(get_model_directory("instructblip")), get_tuned_tower_path("instructblip"))
    model.save_pretrained(tmp_path)
    assert torch.equal(compute_features(load_model(tmp_path)), compute_features(model))


def test_patch_supports_host_from_entry_point(get_model_directory, get_tuned_tower_path, tmp_path, monkeypatch):
    (tmp_path / "my_host.py").write_text(
        "from eagle_swap.adapters import Adapter\n"
        "ADAPTER = Adapter('plugin', ('my_vlm',), 'vision_tower', 'linear_2')\n"
    )
    (tmp_path / "my_host-1.dist-info").mkdir()
    (tmp_path / "my_host-1.dist-info" / "METADATA").write_text("Name: my-host\nVersion: 1\n")
    (tmp_path / "my_host-1.dist-info" / "entry_points.txt").write_text(
        "[eagle_swap.adapters]\nplugin = my_host:ADAPTER\n"
    )
    model = load_model(get_model_directory("llava"))
    tower = get_tuned_tower_path("llava")
    model.config.model_type = "my_vlm"
    assert isinstance(find_host(model)[1], GenericAdapter)
    monkeypatch.syspath_prepend(tmp_path)
    list_adapters.cache_clear()
    try:
        assert find_host(model)[1].family == "plugin"
        assert last_swap(patch(model, tower)).changed
    finally:
        list_adapters.cache_clear()
