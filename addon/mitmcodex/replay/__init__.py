"""`mitmcodex replay`: check a capture by sending its turns through the pipeline again."""
