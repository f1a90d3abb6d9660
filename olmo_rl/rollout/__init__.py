"""Which groups form the next batch: a pure ledger and its driver."""
