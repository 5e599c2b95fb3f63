// What the stand-ins for Metal and HIP need from threads.cpp.
#pragma once

extern "C" {
extern int host_thread, host_workgroup[3];

void host_barrier(bool whole_workgroup);
// Waits for the subgroup, and returns what each of its lanes passed, `HOST_SLOT` bytes apart.
const char* host_gather(const void* item, int size);
// Makes the launch fail.
void host_fault(const char* message);
}

constexpr int HOST_SLOT = 128;

template <typename T> struct Gathered {
  static_assert(sizeof(T) <= HOST_SLOT);
  const char* slots;
  explicit Gathered(const T& own) : slots(host_gather(&own, sizeof(T))) {}
  const T& operator[](int lane) const { return *(const T*)(slots + lane * HOST_SLOT); }
};

template <int Lanes> void host_require_uniform(int own) {
  const Gathered<int> all(own);
  for (int lane = 0; lane < Lanes; lane++)
    if (all[lane] != own) host_fault("lanes disagree on an operand that must be uniform");
}

template <int Lanes> unsigned long host_ballot(bool own) {
  const Gathered<bool> all(own);
  unsigned long votes = 0;
  for (int lane = 0; lane < Lanes; lane++) votes |= (unsigned long)all[lane] << lane;
  return votes;
}
