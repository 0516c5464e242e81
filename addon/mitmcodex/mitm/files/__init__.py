"""Read and write flow files."""
