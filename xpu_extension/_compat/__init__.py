"""Every use of a private PyTorch or Triton API, so that an upgrade has few places to break."""
