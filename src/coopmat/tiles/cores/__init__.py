"""The product on a CPU core: packing, and the micro-kernel. It is traced as a kernel's own code is."""
