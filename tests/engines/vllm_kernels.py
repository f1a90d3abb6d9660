"""Plain PyTorch for the compiled CPU kernels that the official vLLM wheel lacks. The rest of vLLM is real."""

import os

import torch
import torch.nn.functional as F
from vllm import _custom_ops
from vllm.v1.worker.block_table import ComputeSlotMappingKernel
from vllm.v1.worker.cpu_worker import CPUWorker


def gumbel_argmax(logits, seeds):
    noise = [
        torch.empty(logits.shape[1]).exponential_(generator=torch.Generator().manual_seed(s)) for s in seeds.tolist()
    ]
    return (logits - torch.stack(noise).log()).argmax(-1)


def silu_and_mul(out, both):
    gate, up = both.chunk(2, -1)
    out.copy_(F.silu(gate) * up)


def map_slots(tokens, _most, starts, positions, block_table, _stride, slots, block_size, *_):
    rows = torch.repeat_interleave(starts.diff().long())
    positions = positions[:tokens]
    blocks = block_table[rows, positions // block_size]
    slots[:tokens] = blocks * block_size + positions % block_size


def store(key, value, key_cache, value_cache, slots, *_, **__):
    block, offset = slots // key_cache.shape[2], slots % key_cache.shape[2]
    key_cache[block, :, offset] = key[: len(slots)]
    value_cache[block, :, offset] = value[: len(slots)]


def attend(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, sliding_window, block_table, **_
):
    starts = query_start_loc.tolist()
    for start, end, length, blocks in zip(starts, starts[1:], seq_lens.tolist(), block_table, strict=False):
        used = blocks[: -(-length // key_cache.shape[2])].long()
        keys, values = (cache[used].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        distance = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        mask = (distance >= 0) & (distance < (sliding_window if sliding_window > 0 else length))
        heads = query[start:end].transpose(0, 1)
        mixed = F.scaled_dot_product_attention(
            heads[None], keys[None], values[None], mask, scale=scale, enable_gqa=True
        )
        output[start:end] = mixed[0].transpose(0, 1).reshape(output[start:end].shape)


def fused_moe(out, x, gate_up, down, _gate_up_bias, _down_bias, weights, experts, *_):
    gate, up = torch.einsum("tkod,td->tko", gate_up[experts.long()], x).chunk(2, -1)
    out.copy_(torch.einsum("tkdh,tkh,tk->td", down[experts.long()], F.silu(gate) * up, weights.to(x.dtype)))


torch.ops._C.prepack_moe_weight = lambda weight, out, isa: out.copy_(weight)
torch.ops._C.cpu_fused_moe = fused_moe
torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.ops._C.fused_gumbel_argmax = gumbel_argmax
torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1)
torch.ops._C.silu_and_mul = silu_and_mul
_custom_ops.cpu_attn_get_scheduler_metadata = lambda *_, **__: None
_custom_ops.cpu_attn_reshape_and_cache = store
_custom_ops.cpu_attention_with_kv_cache = attend
ComputeSlotMappingKernel.kernel._impl = map_slots


class Worker(CPUWorker):
    """Naming this class makes vLLM's worker process import this module."""

    def sleep(self, level=1):
        self._note("sleep")

    def wake_up(self, tags=None):
        self._note("wake " + " ".join(tags))

    def _note(self, event):
        with open(os.environ.get("SLEEP_LOG", os.devnull), "a") as log:
            print(event, file=log)
