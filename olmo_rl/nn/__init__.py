"""Models, packing and LoRA."""
