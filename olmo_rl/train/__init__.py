"""All that faces OLMo-core's Trainer: train modules, the data loader and callbacks."""
