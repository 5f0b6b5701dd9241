"""`Checkpointer`: its saves, its restores, and the steps under its root."""
