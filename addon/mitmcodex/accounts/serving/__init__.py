"""A request in the pool: what it belongs to, its way through the accounts, and who paid."""
