"""Planning and compiling for a GPU that is not here."""
