"""dropout(layer_norm(x) * u): the public function and module, the op, and its decomposition."""
