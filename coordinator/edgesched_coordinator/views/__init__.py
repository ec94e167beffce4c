"""Read-only reports: status, explain, the overview and more. Start at `queries`, which lists them."""
