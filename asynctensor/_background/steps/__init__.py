"""The numbered steps under the root of a Checkpointer, for one process or many ranks."""
