"""Plans, the registry and PyTorch's rules for metadata. Nothing here launches a kernel."""
