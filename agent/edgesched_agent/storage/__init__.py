"""What a node keeps in its state folder: blobs, the ledger, records and logs."""
