"""Building one rank's part of a model as its layout and hardware ask, and filling it from a folder's weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from olmo_rl.errors import UsageError
from olmo_rl.learner.parallel import Ranks
from olmo_rl.learner.settings import LearnerSettings
from olmo_rl.nn.architecture import hf_name, hf_parts
from olmo_rl.nn.config import LoraConfig, ModelConfig
from olmo_rl.nn.families import architecture_of
from olmo_rl.nn.heads import LogprobHead
from olmo_rl.nn.kernel_choice import choose_kernel, fused_norm_works
from olmo_rl.nn.logprobs import HeadSettings
from olmo_rl.nn.lora import add_slots, initial_factor
from olmo_rl.nn.pack_view import Kernel
from olmo_rl.nn.transformer import PackedTransformer, build_transformer
from olmo_rl.nn.weights import FolderWeights


def check_layout(config: LearnerSettings, model: ModelConfig, hf_config: Any, *, scalar_head: bool) -> None:
    """Refuses a layout that this model cannot have."""
    architecture = architecture_of(hf_config)
    if config.tp_degree > 1 and (model.lora is not None or scalar_head):
        raise UsageError("tp_config works with neither LoRA nor a reward model: remove it, and use FSDP alone.")
    if (heads := architecture.key_heads) % (config.tp_degree * config.cp_degree):
        raise UsageError(f"{config.degree_names} must divide the {heads} key-value heads of '{model.name}'.")
    if model.routing_replay and (architecture.experts is None or scalar_head):
        raise UsageError("model.routing_replay is for RL on a mixture of experts, which this run is not. Remove it.")
    if model.routing_replay and architecture.experts is not None and architecture.experts.count > 256:
        raise UsageError("model.routing_replay stores an expert in a byte, so it takes at most 256 experts a layer.")
    if architecture.experts is not None and config.tp_degree > 1:
        raise UsageError("tp_config does not work with a mixture of experts: remove it, or use cp_config.")
    if architecture.experts is not None and model.lora is not None and model.lora.mlp:
        raise UsageError(f"LoRA cannot adapt the experts of '{model.name}'. Set model.lora.mlp=false.")


def build_shard(
    model: ModelConfig, hf_config: Any, ranks: Ranks, *, scalar_head: bool, frozen: bool, slots: LoraConfig | None
) -> PackedTransformer:
    """This rank's part of the model, with storage and no values. `slots` chooses layers for `add_slots`."""
    config = ranks.config
    kernel = _kernel(hf_config, ranks)
    # The compiler fuses the plain norm itself, and the fused one knows nothing of sharded tensors.
    fused_norm = kernel == "flash_2" and config.tp_degree == 1 and not config.compile_model
    module = build_transformer(
        hf_config,
        model.lora,
        scalar_head=scalar_head,
        fused_norm=fused_norm and fused_norm_works(hf_config.hidden_size, ranks.device),
        lean=config.ac_config is None and not config.compile_model,  # Those two choose what is kept themselves.
        device="cpu" if ranks.rehearsal else "meta",  # Fake tensors take no memory, and cannot be moved later.
    )
    module.kernel = kernel
    if isinstance(module.lm_head, LogprobHead):
        # Compiled, the head adds at repeated indices in no fixed order.
        compiled = config.compile_model and ranks.device.type == "cuda" and not config.deterministic
        module.lm_head.settings = HeadSettings(ranks.on_gpu, model.float32_head, compiled)
    if slots is not None:
        module.slots = add_slots(module, slots)
    if frozen:
        module.requires_grad_(False)
    module.store_frozen_in(ranks.dtype)
    ranks.parallelize(module)
    if not ranks.rehearsal:
        module.allocate(ranks.device)
    return module


def _kernel(hf_config: Any, ranks: Ranks) -> Kernel:
    config = ranks.config
    if ranks.rehearsal:
        # Every kernel keeps about the same tensors, and only torch's runs on fake ones: `blocks` reads its masks.
        return "torch"
    # Flash attention has no float32, and its backward pass adds in no fixed order.
    flash = ranks.on_gpu and ranks.dtype == torch.bfloat16 and not config.deterministic
    if config.attention not in ("auto", "blocks") and ranks.dtype != torch.bfloat16:
        raise UsageError(f"attention={config.attention} needs a GPU that computes in bfloat16. Set attention=auto.")
    return choose_kernel(config.attention, architecture_of(hf_config), ranks.device, flash=flash)


def load_weights(parameters: Mapping[str, Tensor], source: FolderWeights, hf_config: Any, model_name: str) -> None:
    """Fills every shard. Adapters, and a scalar head that the folder lacks, start so that they change nothing."""
    wanted = {part for name in parameters for part in hf_parts(name, hf_config)}
    for name in source.shapes:
        if name.startswith("model.") and name not in wanted:
            raise UsageError(f"The weights of '{model_name}' do not fit its config, which has no place for {name}.")
    for name, parameter in parameters.items():
        shape, key = tuple(parameter.shape), hf_name(name, hf_config)
        if name.endswith(("lora_a", "lora_b")):
            value = initial_factor(name, shape)
        elif key == "score.weight" and key not in source.shapes:
            value = torch.zeros(shape)
        else:
            _check_shapes(hf_parts(name, hf_config), shape, source, model_name)
            value = source.read(key)
        copy_into(parameter, value)


def _check_shapes(parts: list[str], whole: tuple[int, ...], source: FolderWeights, model_name: str) -> None:
    shape = (whole[0] // len(parts), *whole[1:])
    for part in parts:
        if (found := source.shapes.get(part, "no such tensor")) != shape:
            raise UsageError(
                f"The weights of '{model_name}' do not fit its config: {part} should be {shape}; found {found}."
            )


@torch.no_grad()
def copy_into(target: Any, source: Tensor) -> None:
    """Copies a whole or like-sharded tensor into this rank's shard, with no communication."""
    if isinstance(target, DTensor) and not isinstance(source, DTensor):
        source = distribute_tensor(source, target.device_mesh, target.placements, src_data_rank=None)
    target.copy_(source)
