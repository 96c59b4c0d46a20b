import pytest

from eagle_swap.adapters import resolve_host
from eagle_swap.errors import ConfigError
from eagle_swap.runtime import DeviceConfig, DistributedContext
from eagle_swap.train.host_loading import load_training_runner


@pytest.mark.parametrize(("world_size", "bits", "message"), [(1, None, "several processes"), (2, 4, "quantized")])
def test_load_training_runner_rejects_sharding_that_cannot_apply(get_model_directory, world_size, bits, message):
    reference, context = resolve_host(get_model_directory("llava")), DistributedContext(0, world_size)
    with pytest.raises(ConfigError, match=message):
        load_training_runner(reference, DeviceConfig.from_options("cpu"), context, bits=bits, shard_host=True)
