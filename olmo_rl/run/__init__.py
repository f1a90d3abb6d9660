"""The whole run's config, and building, starting or replaying it."""
