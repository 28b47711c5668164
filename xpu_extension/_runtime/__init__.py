"""Who serves a call, how it is planned, and what is counted."""
