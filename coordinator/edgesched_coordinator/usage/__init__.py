"""What accounts have used: each node writes sheets of its own, and the ledger keeps them."""
