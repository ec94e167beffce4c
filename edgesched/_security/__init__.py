"""The join token, and the certificates and credentials that derive from it."""
