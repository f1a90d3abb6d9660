"""Reinforcement learning for language models, as a plugin to OLMo-core.

The names in `__init__.pyi` are the public API; the modules that define them may move. Each is imported on first use,
so that the command line and the verifier processes start without torch.
"""

import logging

import lazy_loader

__version__ = "0.2.0"

# OLMo-core warns on import that Transformer Engine is absent. Nothing here uses it.
logging.getLogger("olmo_core.nn.attention.te_attn_api").setLevel(logging.ERROR)

__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name != "__version__"]
