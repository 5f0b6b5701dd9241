"""One message, which is a safetensors file: as bytes on the caller's thread, or as a job that a stream serves."""
