"""Weight files: safetensors to read and write, and GGUF to read. `docs/files.md` specifies what is stored."""
