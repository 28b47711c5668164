"""What a user's kernel gets without asking, and what it is held to."""
