"""The files for `-s`. They have this folder to themselves, because mitmproxy puts it on sys.path."""
