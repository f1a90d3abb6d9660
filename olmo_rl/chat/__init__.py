"""Between messages and token ids: chat templates, rendering, and where a reply ends."""
