"""A conversation as the client knows it: transcripts, turns and checks on them. No I/O."""
