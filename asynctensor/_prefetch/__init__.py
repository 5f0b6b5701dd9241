"""`prefetch`: batches that are read and copied ahead of their use."""
