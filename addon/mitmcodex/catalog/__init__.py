"""Which conversations there are, and where. The files are the only truth, and the catalog is a cache of them."""
