"""Reinforcement learning for language models, as a plugin to OLMo-core."""

__version__ = "0.1.0"
