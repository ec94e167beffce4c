"""What nodes say and store: messages, records and views."""
