"""What every agent decides for itself: who coordinates (`election`), and how records merge (`registry`)."""
