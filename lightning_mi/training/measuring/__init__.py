"""From probes to readings: replaying the module's step, on every rank."""
