"""The state folder: this node's identity, records, ledger, blobs and logs. `formats` lists its files."""
