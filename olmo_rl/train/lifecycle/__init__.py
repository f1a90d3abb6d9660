"""What every train module adds to the Trainer, so that a run starts, stays in step and ends in good order."""
