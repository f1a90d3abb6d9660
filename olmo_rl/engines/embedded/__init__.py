"""The engine that needs only PyTorch: a paged cache, continuous batching and weight updates between steps."""
