// A pretend Intel GPU: enough of libdrm and of the i915 kernel driver for Mesa to compile shaders. It runs nothing.
// Preload it, with the chip's ID in INTEL_PCI_ID.
#define _GNU_SOURCE
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <i915_drm.h>
#include <xf86drm.h>

#define GIB (1ull << 30)
#define ADDRESS_SPACE (1ull << 48)
#define PARAM_PXP_STATUS 58

static unsigned chip(void) { return strtoul(getenv("INTEL_PCI_ID"), NULL, 16); }

// Its device node is a sparse file, so that mapping a buffer works.
static drmDevicePtr device(void) {
  static char path[64], *nodes[DRM_NODE_MAX];
  static drmPciBusInfo bus;
  static drmPciDeviceInfo pci;
  static drmDevice found;
  if (!*path) {
    int file = memfd_create("gpu", 0);
    if (ftruncate(file, 1ull << 44)) abort();
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
  }
  nodes[DRM_NODE_PRIMARY] = nodes[DRM_NODE_RENDER] = path;
  pci = (drmPciDeviceInfo){.vendor_id = 0x8086, .device_id = chip(), .revision_id = 8};
  found = (drmDevice){nodes, 1 << DRM_NODE_RENDER, DRM_BUS_PCI, {.pci = &bus}, {.pci = &pci}};
  return &found;
}

int drmGetDevices2(uint32_t flags, drmDevicePtr devices[], int most) {
  if (devices) devices[0] = device();
  return 1;
}

int drmGetDevice2(int file, uint32_t flags, drmDevicePtr *found) {
  *found = device();
  return 0;
}

drmVersionPtr drmGetVersion(int file) {
  static drmVersion version = {1, 6, 0, 4, "i915", 0, "", 0, ""};
  return &version;
}

void drmFreeDevice(drmDevicePtr *found) {}
void drmFreeDevices(drmDevicePtr devices[], int count) {}
void drmFreeVersion(drmVersionPtr version) {}

static void query(struct drm_i915_query_item *item) {
  union {
    char bytes[512];
    struct drm_i915_query_topology_info topology;
    struct drm_i915_query_engine_info engines;
    struct drm_i915_query_memory_regions memory;
  } answer = {0};
  switch (item->query_id) {
  case DRM_I915_QUERY_TOPOLOGY_INFO:
  case DRM_I915_QUERY_GEOMETRY_SUBSLICES: {
    // One slice of eight cores. Alchemist's have 16 vector engines, and Battlemage's 8.
    int engines = chip() >> 8 == 0x56 ? 16 : 8;
    answer.topology = (struct drm_i915_query_topology_info){0, 1, 8, engines, 1, 1, 2, engines / 8};
    answer.bytes[sizeof answer.topology] = 1;
    memset(answer.bytes + sizeof answer.topology + 1, 0xff, 1 + engines);
    break;
  }
  case DRM_I915_QUERY_ENGINE_INFO:
    answer.engines.num_engines = 1;
    break;
  case DRM_I915_QUERY_MEMORY_REGIONS:
    answer.memory.num_regions = 2;  // the host's and its own
    for (int kind = 0; kind < 2; kind++) {
      struct drm_i915_memory_region_info *region = &answer.memory.regions[kind];
      region->region.memory_class = kind;
      region->probed_size = region->unallocated_size = 8 * GIB;
    }
    break;
  default:
    item->length = -EINVAL;
    return;
  }
  if (item->length) memcpy((void *)item->data_ptr, &answer, sizeof answer);
  item->length = sizeof answer;
}

static int parameter(int name) {
  switch (name) {
  case I915_PARAM_CHIPSET_ID: return chip();
  case I915_PARAM_CS_TIMESTAMP_FREQUENCY: return 19200000;
  case I915_PARAM_MMAP_GTT_VERSION: return 4;
  case I915_PARAM_PERF_REVISION:
  case PARAM_PXP_STATUS: return 0;
  default: return 1;
  }
}

// Runs `statement` with `it` pointing at the request's structure. Any other request succeeds and does nothing.
#define ANSWER(name, type, statement) \
  case _IOC_NR(DRM_IOCTL_##name): {   \
    struct type *it = argument;       \
    statement;                        \
    break;                            \
  }

int ioctl(int file, unsigned long request, ...) {
  static unsigned handles;
  va_list rest;
  va_start(rest, request);
  void *argument = va_arg(rest, void *);
  va_end(rest);
  if (_IOC_TYPE(request) != DRM_IOCTL_BASE) return syscall(SYS_ioctl, file, request, argument);
  switch (_IOC_NR(request)) {
    ANSWER(GET_CAP, drm_get_cap, it->value = 1)
    ANSWER(SYNCOBJ_CREATE, drm_syncobj_create, it->handle = 1)
    ANSWER(I915_GEM_CREATE, drm_i915_gem_create, it->handle = ++handles)
    ANSWER(I915_GEM_CREATE_EXT, drm_i915_gem_create_ext, it->handle = ++handles)
    ANSWER(I915_GEM_USERPTR, drm_i915_gem_userptr, it->handle = ++handles)
    ANSWER(I915_GEM_MMAP_OFFSET, drm_i915_gem_mmap_offset, it->offset = it->handle * GIB)
    ANSWER(I915_GEM_CONTEXT_CREATE, drm_i915_gem_context_create, it->ctx_id = 1)
    ANSWER(I915_GEM_VM_CREATE, drm_i915_gem_vm_control, it->vm_id = 1)
    ANSWER(I915_GEM_CONTEXT_GETPARAM, drm_i915_gem_context_param,
           it->value = it->param == I915_CONTEXT_PARAM_GTT_SIZE ? ADDRESS_SPACE : 0)
    ANSWER(I915_GEM_GET_APERTURE, drm_i915_gem_get_aperture, it->aper_size = it->aper_available_size = ADDRESS_SPACE)
    ANSWER(I915_GETPARAM, drm_i915_getparam, *it->value = parameter(it->param))
    ANSWER(I915_QUERY, drm_i915_query,
           for (unsigned i = 0; i < it->num_items; i++) query((struct drm_i915_query_item *)it->items_ptr + i))
  }
  return 0;
}
