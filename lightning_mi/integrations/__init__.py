"""The hosts: each ties one training framework to the core in `tracker`."""
