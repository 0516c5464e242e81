"""What the user sees: views, commands, the log, and how much of it is kept."""
