"""OLMo-core's `Transformer`, taught to run a pack."""

from typing import Any

import numpy as np
import torch
from olmo_core.nn.transformer import Transformer
from olmo_core.utils import mark_dynamic
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from olmo_rl.nn._upstream import (
    CHECKPOINT_WRAPPER,
    hush_checkpoint_policy_warning,
    let_the_budget_ignore_meshes,
    unwrapped,
)
from olmo_rl.nn.architecture import transformer_config
from olmo_rl.nn.attention import PackedAttention
from olmo_rl.nn.config import LoraConfig
from olmo_rl.nn.context_parallel import own_rows
from olmo_rl.nn.expert_block import ExpertBlock
from olmo_rl.nn.heads import ScoreHead, join_shares
from olmo_rl.nn.lora import LoraLinear, add_adapters
from olmo_rl.nn.pack_view import Kernel, PackView
from olmo_rl.nn.packing import Pack
from olmo_rl.nn.precision import cast_once
from olmo_rl.nn.routes import RoutingCounts, routes_by_row

_VARYING_NUMBERS = r".*\.max_queries,.*\.max_keys,"


class PackedTransformer(Transformer):
    """With a pack it returns a `HeadOutput` for the pack's targets. Without one it is the stock model."""

    kernel: Kernel = "blocks"
    slots: dict[str, LoraLinear]
    """Only in a model that several adapters take turns in: the layers that can hold one."""
    _compiled = False
    _cp_mesh: DeviceMesh | None = None

    def forward(  # type: ignore[override]
        self,
        input_ids: Tensor,
        *,
        pack: Pack | None = None,
        targets: Any = None,
        temperature: float = 1.0,
        routes: Tensor | None = None,
        counts: RoutingCounts | None = None,
        top: int = 0,
        **kwargs: Any,
    ) -> Any:
        """A mixture of experts uses `routes` (target, layer, choice) where given, and adds what it used to `counts`."""
        if pack is None:
            return super().forward(input_ids, **kwargs)
        own = own_rows(len(pack.tokens), self._cp_mesh)
        # The residual stream is in the compute precision in every layout, as it is in the engines.
        hidden = cast_once(self.embeddings(input_ids[:, own]))
        if self.embed_scale is not None:
            # transformers and vLLM round the scale itself.
            hidden = hidden * torch.tensor(self.embed_scale, dtype=hidden.dtype)
        views: dict[int | None, PackView] = {}
        given = None if routes is None else routes_by_row(pack, routes)[own]
        for layer, block in enumerate(self.blocks.values()):
            attention: Any = block.attention
            # Layers with the same window have the same rotary tables too.
            window = attention.window_size
            if window not in views:
                views[window] = PackView(pack, attention.rope, window, self.kernel, input_ids.device, own)
                if self._compiled:
                    views[window].mark_dynamic()
            if isinstance(unwrapped(block), ExpertBlock):
                layer_routes = None if given is None else given[:, layer].long()
                hidden, own_choice = block(hidden, view=views[window], routes=layer_routes)
                if counts is not None:
                    counts.add(layer, own_choice, layer_routes)
            else:
                hidden = block(hidden, view=views[window])

        rows = pack.target_row_array
        if self._cp_mesh is None:
            return self.lm_head(hidden, rows=rows, targets=targets, temperature=temperature, top=top)
        mine = np.flatnonzero((rows >= own.start) & (rows < own.stop))
        entries = torch.from_numpy(mine).to(input_ids.device)
        share = self.lm_head(
            hidden, rows=rows[mine] - own.start, targets=targets[entries], temperature=temperature, top=top
        )
        return join_shares(share, entries, len(rows), self._cp_mesh)

    def divide_packs(self, mesh: DeviceMesh) -> None:
        """Context parallelism. The mesh's ranks all pass the same pack, and all get its whole result."""
        self._cp_mesh = mesh
        for module in self.modules():
            if isinstance(module, PackedAttention):
                module.cp_group = mesh.get_group()

    def store_frozen_in(self, dtype: torch.dtype) -> None:
        """What never changes needs no float32 master. It comes before sharding."""
        stored: dict[Tensor, nn.Parameter] = {}  # By the old parameter, so that a tied head stays tied.
        for module in self.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                if not parameter.requires_grad and parameter.dtype != dtype:
                    if parameter not in stored:
                        stored[parameter] = nn.Parameter(parameter.to(dtype), requires_grad=False)
                    module.register_parameter(name, stored[parameter])

    def apply_activation_checkpointing(self, *args: Any, **kwargs: Any) -> None:
        super().apply_activation_checkpointing(*args, **kwargs)
        for name, module in self.named_modules():
            if isinstance(module, PackedAttention):
                module.checkpointed = CHECKPOINT_WRAPPER in name

    def compile_blocks(self, backend: Any = "inductor") -> None:
        """Compiles for packs of any length. `apply_compile` would first spend a graph on the first pack's."""
        # Windows, filler passes and no-grad passes each add variants. Past the limit, blocks would run eagerly
        # and ignore the activation budget.
        torch.compiler.config.recompile_limit = max(64, torch.compiler.config.recompile_limit)
        if _VARYING_NUMBERS not in torch.compiler.config.dynamic_sources:
            torch.compiler.config.dynamic_sources += _VARYING_NUMBERS
        hush_checkpoint_policy_warning()
        let_the_budget_ignore_meshes()
        for block in self.blocks.values():
            # Inside any checkpointing wrapper, and inside FSDP's hooks, which hand on a tensor with no marks.
            inner: Any = unwrapped(block)
            inner.forward = _with_dynamic_rows(torch.compile(inner.forward, backend=backend))
        self._compiled = True

    def parameters_by_name(self) -> dict[str, Tensor]:
        """By OLMo-core's names, whatever wraps them. A tied head appears once, as the embedding."""
        return {name.replace(f"{CHECKPOINT_WRAPPER}.", ""): parameter for name, parameter in self.named_parameters()}

    def allocate(self, device: torch.device) -> None:
        """Gives the parameters, sharded by now, their uninitialised storage."""
        self.to_empty(device=device)
        if self.tie_word_embeddings:
            self.lm_head.w_out.weight = self.embeddings.weight


def _with_dynamic_rows(forward: Any) -> Any:
    def marked_forward(hidden: Tensor, **kwargs: Any) -> Tensor:
        mark_dynamic(hidden, 1, strict=False)
        if kwargs.get("routes") is not None:
            mark_dynamic(kwargs["routes"], 0, strict=False)
        return forward(hidden, **kwargs)

    return marked_forward


def build_transformer(
    hf_config: Any,
    lora: LoraConfig | None = None,
    *,
    scalar_head: bool = False,
    fused_norm: bool = False,
    lean: bool = False,
    device: str = "meta",
) -> PackedTransformer:
    """The model with no weights in it, ready to be sharded and loaded."""
    config = transformer_config(hf_config, fused_norm=fused_norm, lean=lean)
    model = PackedTransformer(
        d_model=config.d_model,
        vocab_size=config.vocab_size,
        n_layers=config.n_layers,
        block=config.block,
        block_pattern=config.block_pattern,
        lm_head=config.lm_head,
        embed_scale=config.embed_scale,
        tie_word_embeddings=config.tie_word_embeddings and not scalar_head,
        init_device=device,
    )
    if scalar_head:
        assert isinstance(model.lm_head.norm, nn.Module)
        model.lm_head = ScoreHead(model.lm_head.norm, model.d_model, device)  # type: ignore[assignment]
    if lora is not None:
        add_adapters(model, lora)
    return model
