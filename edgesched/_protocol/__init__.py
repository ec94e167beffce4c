"""What nodes send and store: messages, records and views. Start at wire/."""
