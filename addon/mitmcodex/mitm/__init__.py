"""The only code that imports mitmproxy. addon.py and options.py wire it up."""
