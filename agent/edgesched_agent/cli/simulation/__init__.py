"""What `edgesched simulate` reads, works out and writes."""
