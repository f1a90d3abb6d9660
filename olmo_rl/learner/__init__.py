"""The training core: forward, backward and optimizer steps, with no Trainer."""
