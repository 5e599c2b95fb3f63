# clang builds HIP for AMD's GPUs, and builds HIP and Metal for the host; llvm-objdump shows the opcodes.
# SPIRV-Cross is what MoltenVK turns SPIR-V into Metal with.

if ! command -v clang-19 >/dev/null || ! command -v ld.lld-19 >/dev/null || ! command -v llvm-objdump-19 >/dev/null; then
  DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends clang-19 lld-19 llvm-19
fi
command -v spirv-cross >/dev/null || DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends spirv-cross
