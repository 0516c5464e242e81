"""`mitmcodex accounts`: changing the pool, and showing its state."""
