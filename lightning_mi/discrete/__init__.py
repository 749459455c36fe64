"""Information in discrete data."""
