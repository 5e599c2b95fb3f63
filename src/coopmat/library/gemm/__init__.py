"""Matrix multiplication, written in the kernel language and built from parts."""
