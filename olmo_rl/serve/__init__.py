"""The Tinker API, served from a shared base model and the engines."""
