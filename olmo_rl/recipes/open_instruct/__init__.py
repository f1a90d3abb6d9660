"""From the flags of open-instruct's GRPO scripts to a config."""
