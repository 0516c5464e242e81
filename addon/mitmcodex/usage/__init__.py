"""Where the tokens went: totals, the costliest parts of the context, and cache misses."""
