"""Where a Trainer's batches of groups come from: sampled as it trains, or replayed from a run folder."""
