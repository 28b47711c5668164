"""From a module's forward to a graph and the guards under which it holds."""
