"""Takes each inference request straight to a replica. No numpy: agents route too."""
