"""A bucket's parameters: their shards, their gathered copy, and what scripts do to them."""
