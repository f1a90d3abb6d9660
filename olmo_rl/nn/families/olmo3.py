"""OLMo 3: OLMo 2 with sliding windows in most layers. RoPE scaling applies to the other layers only."""

from typing import Any

from olmo_rl.nn.families.base import FULL, SLIDING
from olmo_rl.nn.families.olmo2 import Olmo2


class Olmo3(Olmo2):
    model_type = "olmo3"
    tiny_models = {"tiny-olmo3": {"sliding_window": 16, "layer_types": [SLIDING, FULL]}}

    def mend_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        """A config with one RoPE base means it for every layer. transformers 5 gives the sliding ones 500,000."""
        rope = fields.get("rope_parameters") or {}
        base = rope.get("rope_theta", fields.get("rope_theta"))
        if FULL in rope or SLIDING in rope or base is None:
            return fields
        scaling = dict(fields.pop("rope_scaling", None) or rope)
        scaling.setdefault("rope_type", scaling.get("type", "default"))
        fields.pop("rope_theta", None)
        fields["rope_parameters"] = {
            FULL: scaling | {"rope_theta": base},
            SLIDING: {"rope_type": "default", "rope_theta": base},
        }
        return fields
