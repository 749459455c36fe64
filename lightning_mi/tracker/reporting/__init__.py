"""From readings to loggers, files and the user."""
