"""`fuse`: tracing what a module computes, matching that against patterns, and running the result."""
