"""Process groups, as the engine uses them."""
