"""How one prompt becomes scored episodes."""
