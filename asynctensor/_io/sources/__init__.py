"""From what a caller gave as `src` to a catalog of its tensors. Nothing here allocates or shapes a result."""
