"""Makes large micro-batches fail in torch's own allocator."""

import torch
from torch.nn.modules.module import register_module_forward_hook

from eagle_swap.train.optim.projected_linear import ProjectedGradientLinear


def exhaust_memory(device):
    torch.empty(2**60, dtype=torch.uint8, device=device)


def limit_image_count(max_image_count, phase="forward", class_name=None):
    """Return a context in which a training pass over more images fails, in the `forward` or the `backward` phase.

    It fails in the modules of `class_name`. The default is an attention layer of the vision tower, which the backward
    pass reaches after some layers have their gradients.
    """

    def check_size(module, inputs, output):
        is_qkv = isinstance(module, ProjectedGradientLinear) and len(module.weight) == 3 * module.weight.shape[1]
        is_selected = type(module).__name__ == class_name if class_name else is_qkv
        if is_selected and output.requires_grad and len(output) > max_image_count:
            if phase == "forward":
                exhaust_memory(output.device)
            output.register_hook(lambda gradient: exhaust_memory(gradient.device))

    return register_module_forward_hook(check_size)
