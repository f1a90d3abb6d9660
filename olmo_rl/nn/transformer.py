"""OLMo-core's `Transformer`, taught to run a pack."""

from typing import Any

import torch
from olmo_core.nn.attention import AttentionBackendName
from olmo_core.nn.transformer import Transformer
from olmo_core.utils import mark_dynamic
from torch import Tensor

from olmo_rl.nn.architecture import transformer_config
from olmo_rl.nn.attention import PackedAttention, PackView, flash_backend
from olmo_rl.nn.config import LoraConfig
from olmo_rl.nn.families import FAMILIES
from olmo_rl.nn.feed_forward import LeanFeedForward
from olmo_rl.nn.heads import LogprobHead, ScoreHead
from olmo_rl.nn.lora import add_adapters
from olmo_rl.nn.packing import Pack


class PackedTransformer(Transformer):
    """With a pack it returns a `HeadOutput` for the pack's targets. Without one it is the stock model."""

    flash: bool

    def forward(  # type: ignore[override]
        self,
        input_ids: Tensor,
        *,
        pack: Pack | None = None,
        targets: Any = None,
        temperature: float = 1.0,
        **kwargs: Any,
    ) -> Any:
        if pack is None:
            return super().forward(input_ids, **kwargs)
        hidden = self.embeddings(input_ids)
        views: dict[int | None, PackView] = {}
        for block in self.blocks.values():
            attention: Any = block.attention
            # Layers with the same window have the same rotary tables too.
            if attention.window_size not in views:
                views[attention.window_size] = PackView(pack, attention, input_ids.device, self.flash)
            if self.compile_enabled:
                mark_dynamic(hidden, 1, strict=False)
            hidden = block(hidden, view=views[attention.window_size])
        rows = pack.target_rows.to(input_ids.device)
        return self.lm_head(hidden, rows=rows, targets=targets, temperature=temperature)

    def allocate(self, device: torch.device) -> None:
        """Gives the parameters, sharded by now, their uninitialised storage."""
        self.to_empty(device=device)
        if self.tie_word_embeddings:
            self.lm_head.w_out.weight = self.embeddings.weight


def build_transformer(
    hf_config: Any,
    lora: LoraConfig | None = None,
    *,
    scalar_head: bool = False,
    flash: bool = False,
    fused_norm: bool = False,
    lean: bool = False,
) -> PackedTransformer:
    """The model on the meta device, ready to be sharded and loaded."""
    backend = flash_backend() if flash else AttentionBackendName.torch
    # The fused norm is part of the flash-attn 2 package.
    fused_norm = fused_norm and backend == AttentionBackendName.flash_2
    model: Any = transformer_config(hf_config, backend=backend, fused_norm=fused_norm).build(init_device="meta")
    # OLMo-core's configs cannot name a subclass. These add behaviour and no parameters.
    model.__class__, model.flash = PackedTransformer, flash
    model.lm_head.__class__ = LogprobHead
    for block in model.blocks.values():
        block.attention.__class__ = PackedAttention
        if lean:
            block.feed_forward.__class__ = LeanFeedForward
        if FAMILIES[hf_config.model_type].qkv_bias:
            block.attention.w_out.bias = None
    if scalar_head:
        model.lm_head, model.tie_word_embeddings = ScoreHead(model.lm_head.norm, model.d_model), False
    if lora is not None:
        add_adapters(model, lora)
    return model
