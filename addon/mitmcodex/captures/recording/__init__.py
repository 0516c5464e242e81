"""The recording: JSON Lines that hold each item once. docs/recordings.md defines the format."""
