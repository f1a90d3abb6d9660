"""Ray places engine processes on GPUs. It carries neither requests nor weights, and no learner imports it."""
