"""The ways to cut a job into chunks: memory to memory, rows to rows, store to memory, and memory to store."""
