"""Everything beside the callback's hooks that knows a Trainer."""
