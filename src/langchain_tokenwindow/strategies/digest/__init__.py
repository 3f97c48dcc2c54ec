"""A log of the evicted messages, written with no model."""
