"""One model spread over the ranks: loading it, and running a batch through it pack by pack."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from olmo_rl.errors import UsageError
from olmo_rl.learner.batch import Batch, read_batch
from olmo_rl.learner.loading import build_shard, check_layout, load_weights
from olmo_rl.learner.parallel import Ranks
from olmo_rl.nn.config import LoraConfig, ModelConfig
from olmo_rl.nn.families import architecture_of
from olmo_rl.nn.flops import pack_flops
from olmo_rl.nn.heads import HeadOutput
from olmo_rl.nn.hub import load_hf_config, model_folder
from olmo_rl.nn.packing import Pack, Packing
from olmo_rl.nn.routes import RoutingCounts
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
    is_last: bool = True
    """Of its call's passes."""
    routes: Tensor | None = None
    """For each target, the experts to use in each layer."""

    def split(self, values: Tensor) -> dict[int, np.ndarray]:
        """Per-target values by member."""
        parts = np.split(values.detach().float().cpu().numpy(), np.cumsum(self.pack.target_counts)[:-1])
        return dict(zip(self.members, parts, strict=False))


class ShardedModel:
    """A loaded model. Every rank must make the same calls, with the same whole batch."""

    def __init__(
        self,
        model: ModelConfig,
        ranks: Ranks,
        *,
        scalar_head: bool = False,
        frozen: bool = False,
        shapes: Any = None,
        slots: LoraConfig | None = None,
    ):
        """A `frozen` model never changes. A rehearsal gives a transformers config as `shapes`, and reads no file."""
        self.ranks, self.dtype = ranks, ranks.dtype
        self.hf_config = shapes or load_hf_config(model.source)
        self.architecture = architecture_of(self.hf_config)
        check_layout(ranks.config, model, self.hf_config, scalar_head=scalar_head)
        source = None if shapes else FolderWeights(model_folder(model.source))
        self.module = build_shard(model, self.hf_config, ranks, scalar_head=scalar_head, frozen=frozen, slots=slots)
        self.parameters = self.module.parameters_by_name()
        """This rank's shards."""
        self.trained = {name: value for name, value in self.parameters.items() if value.requires_grad}
        self._count_flops = functools.partial(
            pack_flops, self.architecture, weight_gradients=not (model.lora or slots), logits=not scalar_head
        )
        self._replays_routes = model.routing_replay
        self.routing_counts = None
        if (experts := self.architecture.experts) is not None:
            self.routing_counts = RoutingCounts(len(self.architecture.layer_types), experts.count, ranks.device)
        self.awaits_all_reduce = False
        """Under HSDP: a call's passes have begun, and the one that adds up the replicas' gradients has not come."""
        if source is not None:
            load_weights(self.parameters, source, self.hf_config, model.name)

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
        for number, members in enumerate(packs):
            nothing = np.zeros(1, np.int64)
            pack = Pack(
                [batch.sequences[index] for index in members] or [nothing],
                [batch.targets[index] for index in members] or [0],
                share=packing.share,
                multiple_of=ranks.per_pack,
            )
            rows = [batch.inputs[index] for index in members] or [{"target_tokens": nothing}]
            inputs = {key: torch.from_numpy(np.concatenate([row[key] for row in rows])) for key in rows[0]}
            inputs["target_tokens"] = inputs["target_tokens"].long()
            inputs.setdefault("sequence_ids", torch.from_numpy(np.repeat(range(len(rows)), pack.target_counts)))
            inputs = {key: values.to(ranks.device) for key, values in inputs.items()}
            routes = None
            # Only a step's share has them. In a caller's own data, the name is theirs.
            if batch.packs is not None and "routes" in inputs:
                routes = inputs.pop("routes")
            yield Pass(members, pack, inputs, is_last=number == len(packs) - 1, routes=routes)

    def run(self, work: Pass, temperature: float, top: int = 0) -> HeadOutput:
        self.ranks.flops += self._count_flops(work.pack, backward=torch.is_grad_enabled()) // self.ranks.per_pack
        # FSDP gathers the weights in the compute precision; without it, autocast rounds them as they are used.
        device, cast = self.ranks.device, self.dtype != torch.float32 and not self.ranks.sharded
        with torch.autocast(device.type, torch.bfloat16, enabled=cast):
            tokens = work.pack.tokens.to(device)[None]
            targets = work.inputs["target_tokens"]
            options = self._routing(work)
            return self.module(tokens, pack=work.pack, targets=targets, temperature=temperature, top=top, **options)

    def _routing(self, work: Pass) -> dict[str, Any]:
        """What a mixture of experts is given besides the pack."""
        options: dict[str, Any] = {}
        if self._replays_routes and work.routes is not None:
            options["routes"] = work.routes.unflatten(1, (len(self.architecture.layer_types), -1))
        if work.members and torch.is_grad_enabled():
            options["counts"] = self.routing_counts
        return options

    def backward(self, loss: Tensor, *, is_last: bool) -> None:
        """HSDP's replicas are often on other nodes, so they add up their gradients only in a call's last pass."""
        if self.ranks.replicas > 1 and isinstance(self.module, FSDPModule):
            self.module.set_requires_all_reduce(is_last)
            self.awaits_all_reduce = not is_last
        loss.backward()

    def drop_unfinished_call(self) -> None:
        """After an error between two passes, FSDP would add what it still holds to the next step's gradient."""
        if self.awaits_all_reduce and isinstance(self.module, FSDPModule):
            self.module.reset_iter_state()
            self.awaits_all_reduce = False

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
