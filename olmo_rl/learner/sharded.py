"""One model spread over the ranks: loading it, and running a batch through it pack by pack."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor

from olmo_rl.errors import UsageError
from olmo_rl.learner.batch import Batch, read_batch
from olmo_rl.learner.parallel import Ranks
from olmo_rl.nn.architecture import hf_name
from olmo_rl.nn.config import ModelConfig
from olmo_rl.nn.heads import HeadOutput
from olmo_rl.nn.hub import load_hf_config, model_folder
from olmo_rl.nn.packing import Pack, Packing
from olmo_rl.nn.transformer import build_transformer
from olmo_rl.nn.weights import FolderWeights
from olmo_rl.types import Datum


@dataclass
class Pass:
    """One forward pass on this rank."""

    members: list[int]
    """Indices into the batch. With none, this is a pass of no weight that only joins the others' collectives."""
    pack: Pack
    inputs: dict[str, Tensor]
    """`loss_fn_inputs`, flat over the pack's targets, and `sequence_ids`, which number its members from 0."""

    def split(self, values: Tensor) -> dict[int, np.ndarray]:
        """Per-target values by member."""
        parts = np.split(values.detach().float().cpu().numpy(), np.cumsum(self.pack.target_counts)[:-1])
        return dict(zip(self.members, parts, strict=False))


class ShardedModel:
    """A loaded model. Every rank must make the same calls, with the same whole batch."""

    def __init__(self, model: ModelConfig, ranks: Ranks, *, scalar_head: bool = False):
        self.ranks, config = ranks, ranks.config
        self.hf_config = load_hf_config(model.name)
        if config.tp_degree > 1 and (model.lora is not None or scalar_head):
            raise UsageError("tp_config works with neither LoRA nor a reward model: remove it, and use FSDP alone.")
        if (heads := self.hf_config.num_key_value_heads) % config.tp_degree:
            raise UsageError(f"tp_config.degree must divide the {heads} key-value heads of '{model.name}'.")
        source = FolderWeights(model_folder(model.name))
        self.dtype = config.dtype()
        # Flash attention has no float32, and its backward pass adds in no fixed order.
        flash = ranks.device.type == "cuda" and self.dtype == torch.bfloat16 and not config.deterministic
        flash = flash and torch.cuda.get_device_capability()[0] >= 8
        fused_norm = config.tp_degree == 1 and not config.compile_model
        lean = config.ac_config is None and not config.compile_model  # Those two choose what is kept themselves.
        self.module = build_transformer(
            self.hf_config, model.lora, scalar_head=scalar_head, flash=flash, fused_norm=fused_norm, lean=lean
        )
        ranks.parallelize(self.module)
        self.module.allocate(ranks.device)
        self.parameters: dict[str, Tensor] = {
            name.replace("_checkpoint_wrapped_module.", ""): parameter
            for name, parameter in self.module.named_parameters()
        }
        """This rank's shards, by OLMo-core's names. A tied head appears once, as the embedding."""
        wanted = {hf_name(name, self.hf_config) for name in self.parameters}
        if extra := [name for name in source.shapes if name.startswith("model.") and name not in wanted]:
            raise UsageError(f"The weights of '{model.name}' do not fit its config, which has no place for {extra[0]}.")
        for name, parameter in self.parameters.items():
            copy_into(parameter, self._initial_value(name, tuple(parameter.shape), source, model.name))

    def _initial_value(self, name: str, shape: tuple[int, ...], source: FolderWeights, model_name: str) -> Tensor:
        if name.endswith("lora_a"):
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            return torch.empty(shape).uniform_(-(shape[1] ** -0.5), shape[1] ** -0.5, generator=generator)
        key = hf_name(name, self.hf_config)
        if name.endswith("lora_b") or (key == "score.weight" and key not in source.shapes):
            return torch.zeros(shape)
        if source.shapes.get(key) != shape:
            found = source.shapes.get(key, "no such tensor")
            raise UsageError(
                f"The weights of '{model_name}' do not fit its config: {key} should be {shape}; found {found}."
            )
        return source.read(key)

    def read(self, data: Sequence[Datum], temperature: float, needs: Sequence[str] | None = None) -> Batch:
        """Checks the data. If any rank refuses them, all do."""
        verdict: str | int
        try:
            if not 0 < temperature < math.inf:
                raise UsageError(f"The temperature must be above 0, not {temperature}.")
            batch = read_batch(data, self.hf_config.vocab_size, needs)
            verdict = batch.fingerprint()
        except UsageError as error:
            verdict = str(error)
        verdicts = self.ranks.gather(verdict, everyone=True)
        for verdict in verdicts:
            if isinstance(verdict, str):
                raise UsageError(verdict)
        if len(set(verdicts)) > 1:
            raise UsageError(
                "The ranks passed different data. Pass the same whole list on each: the learner divides it."
            )
        return batch

    def passes(self, batch: Batch, packing: Packing) -> Iterator[Pass]:
        """This rank's share of the batch, in as many passes as every other rank has."""
        ranks = self.ranks
        packs = batch.packs
        if packs is None:
            packs = packing.plan(batch.sequences, ranks.dp_size, self.module.d_model)[ranks.dp_rank]
        for members in packs:
            nothing = np.zeros(1, np.int64)
            pack = Pack(
                [batch.sequences[index] for index in members] or [nothing],
                [batch.targets[index] for index in members] or [0],
                share=packing.share,
                multiple_of=ranks.config.tp_degree,
            )
            rows = [batch.inputs[index] for index in members] or [{"target_tokens": nothing}]
            inputs = {key: torch.from_numpy(np.concatenate([row[key] for row in rows])) for key in rows[0]}
            inputs["target_tokens"] = inputs["target_tokens"].long()
            inputs.setdefault("sequence_ids", torch.from_numpy(np.repeat(range(len(rows)), pack.target_counts)))
            yield Pass(members, pack, {key: values.to(ranks.device) for key, values in inputs.items()})

    def run(self, work: Pass, temperature: float) -> HeadOutput:
        # FSDP gathers the weights in the compute precision; without it, autocast rounds them as they are used.
        device, cast = self.ranks.device, self.dtype != torch.float32 and not self.ranks.sharded
        with torch.autocast(device.type, torch.bfloat16, enabled=cast):
            tokens = work.pack.tokens.to(device)[None]
            return self.module(tokens, pack=work.pack, targets=work.inputs["target_tokens"], temperature=temperature)

    def forward(self, data: Sequence[Datum], packing: Packing, temperature: float) -> list[Tensor]:
        """Each datum's log-probs, on every rank."""
        batch = self.read(data, temperature)
        return self.collect(batch, self.logprobs(batch, packing, temperature))

    @torch.no_grad()
    def logprobs(self, batch: Batch, packing: Packing, temperature: float) -> dict[int, np.ndarray]:
        """The log-probs at the targets of this rank's sequences, by their index in the batch."""
        found: dict[int, np.ndarray] = {}
        for work in self.passes(batch, packing):
            found |= work.split(self.run(work, temperature).values)
        self.reshard()
        return found

    def collect(self, batch: Batch, found: Mapping[int, np.ndarray]) -> list[Tensor]:
        """Every rank's per-target values, in the caller's order and as long as the inputs."""
        merged = {index: values for part in self.ranks.gather(found) for index, values in part.items()}
        return [
            batch.spread(index, merged.get(index, np.zeros(len(inputs["target_tokens"]), np.float32)))
            for index, inputs in enumerate(batch.inputs)
        ]

    def reshard(self) -> None:
        """FSDP keeps the head whole for a backward pass. If none comes, that copy would outlive the next update."""
        for module in self.module.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


@torch.no_grad()
def copy_into(target: Any, source: Tensor) -> None:
    """Copies a whole or like-sharded tensor into this rank's shard, with no communication."""
    if isinstance(target, DTensor) and not isinstance(source, DTensor):
        source = distribute_tensor(source, target.device_mesh, target.placements, src_data_rank=None)
    target.copy_(source)
