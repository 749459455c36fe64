"""The information bottleneck and its deterministic form."""
