"""A conversation as the client knows it: turns, replies and transcripts. No I/O."""
