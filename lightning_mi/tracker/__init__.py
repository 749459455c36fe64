"""Measuring a model as it trains, in any loop. Nothing here knows Lightning: a `Host` stands for the loop."""
