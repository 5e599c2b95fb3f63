# Two WGSL compilers under Node (naga, and Dawn with its runtime), and a browser. vulkan.sh supplies the driver.

export COOPMAT_NODE_MODULES="$TOOLS/webgpu/node_modules"
if [ ! -d "$COOPMAT_NODE_MODULES/naga-wasm" ] || [ ! -d "$COOPMAT_NODE_MODULES/webgpu" ]; then
  mkdir -p "$TOOLS/webgpu"
  npm install --prefix "$TOOLS/webgpu" --no-save --no-package-lock --no-audit --no-fund --ignore-scripts \
    naga-wasm@30.1.0 webgpu@0.6.2
fi

if ! command -v chromium >/dev/null; then
  DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends chromium
fi
