"""From the History to loggers, files and the user."""
