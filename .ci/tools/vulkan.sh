# Mesa's software driver (lavapipe), the loader, the validation layer and SPIRV-Tools.
# Debian 12's builds predate cooperative matrices, so these come from conda-forge.

vulkan_prefix="$TOOLS/vulkan"
vulkan_exposed="$vulkan_prefix/exposed"

if [ ! -e "$vulkan_exposed/complete" ]; then
  micromamba create --quiet --yes --prefix "$vulkan_prefix" --override-channels --channel conda-forge \
    mesa-lavapipe=26.2.3 libvulkan-loader vulkan-validation-layers spirv-tools
  # The prefix has its own zlib, ICU and more, which must not shadow the system's. Its libstdc++ has to: the layer
  # needs a newer one than Debian's, which NumPy would have loaded first.
  mkdir -p "$vulkan_exposed/bin" "$vulkan_exposed/lib" "$vulkan_exposed/layers"
  ln -sf "$vulkan_prefix"/bin/spirv-{val,dis,as} "$vulkan_exposed/bin"
  ln -sf "$vulkan_prefix"/lib/{libvulkan.so.1,libstdc++.so.6} "$vulkan_exposed/lib"
  sed "s|\"libVkLayer|\"$vulkan_prefix/lib/libVkLayer|" \
    "$vulkan_prefix/share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json" \
    >"$vulkan_exposed/layers/VkLayer_khronos_validation.json"
  touch "$vulkan_exposed/complete"
fi

export PATH="$vulkan_exposed/bin:$PATH"
export LD_LIBRARY_PATH="$vulkan_exposed/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
export VK_DRIVER_FILES="$vulkan_prefix/share/vulkan/icd.d/lvp_icd.$(uname -m).json"
export VK_LAYER_PATH="$vulkan_exposed/layers"
# The layer runs spirv-val on every module, and any message from it becomes a DeviceError.
export COOPMAT_VULKAN_VALIDATE=1
# Tests run each kernel once on little data, so LLVM's optimizer would cost more than all the rest.
export GALLIVM_PERF=nopt
