"""From a catalog to the tree that a caller asked for."""
