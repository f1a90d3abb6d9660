"""A model as a verifier, behind an OpenAI-compatible endpoint."""
