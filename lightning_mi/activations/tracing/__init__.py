"""Watching one real step, to learn which rows, layers and labels to read from all the others."""
