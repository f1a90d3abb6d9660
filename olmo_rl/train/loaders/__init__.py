"""Where a Trainer's batches come from: sampled as it trains, replayed from a run folder, or a list in memory."""
