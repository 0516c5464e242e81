"""The benchmark behind scripts/bench. It needs Linux, and stays on loopback."""
