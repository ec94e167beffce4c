"""Read-only reports: status, explain and the overview."""
