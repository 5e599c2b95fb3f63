// Runs a workgroup as user-level threads, each on its own stack. A thread runs until it must wait, and turns go
// alternately up and down the workgroup, so a missing barrier gives a wrong number every time.
#include "threads.h"

#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

int host_thread, host_workgroup[3];

namespace {

constexpr int MAX_THREADS = 1024, STACK_BYTES = 1 << 20;

struct Barrier {
  int arrived, phase;
};
struct Thread {
  ucontext_t context;
  void* stack;
  const Barrier* awaited;
  int awaited_phase, gathers;
  bool finished;
};

Thread threads[MAX_THREADS];
Barrier workgroup_barrier, subgroup_barriers[MAX_THREADS];
// Two sets, since a lane may start its next gather while another still reads the last.
alignas(64) char slots[2][MAX_THREADS][HOST_SLOT];
ucontext_t scheduler;
int thread_count, lane_count;
const char* fault;
void (*body)(void**, void*);
void **buffers, *scalars;

void start() {
  body(buffers, scalars);
  threads[host_thread].finished = true;
}

void run_workgroup() {
  workgroup_barrier = {};
  for (int number = 0; number < thread_count; number++) {
    Thread& thread = threads[number];
    if (!thread.stack) {
      thread.stack = malloc(STACK_BYTES);
      getcontext(&thread.context);
    }
    thread.context.uc_stack = {thread.stack, 0, STACK_BYTES};
    thread.context.uc_link = &scheduler;
    makecontext(&thread.context, start, 0);
    thread.awaited = nullptr, thread.gathers = 0, thread.finished = false;
    subgroup_barriers[number] = {};
  }
  for (int round = 0, unfinished = thread_count; unfinished && !fault; round++) {
    bool moved = false;
    for (int turn = 0; turn < thread_count; turn++) {
      host_thread = round % 2 ? turn : thread_count - 1 - turn;
      Thread& thread = threads[host_thread];
      if (thread.finished || (thread.awaited && thread.awaited->phase == thread.awaited_phase)) continue;
      swapcontext(&scheduler, &thread.context);
      moved = true, unfinished -= thread.finished;
    }
    if (!moved) host_fault("some threads wait at a barrier that others never reach");
  }
}

}  // namespace

void host_fault(const char* message) { fault = fault ? fault : message; }

void host_barrier(bool whole_workgroup) {
  Thread& thread = threads[host_thread];
  Barrier& barrier = whole_workgroup ? workgroup_barrier : subgroup_barriers[host_thread / lane_count];
  thread.awaited = &barrier, thread.awaited_phase = barrier.phase;
  if (++barrier.arrived == (whole_workgroup ? thread_count : lane_count)) barrier = {0, barrier.phase + 1};
  swapcontext(&thread.context, &scheduler);
}

const char* host_gather(const void* item, int size) {
  auto& set = slots[threads[host_thread].gathers++ % 2];
  memcpy(set[host_thread], item, size);
  host_barrier(false);
  return set[host_thread / lane_count * lane_count];
}

// Returns what went wrong, or null.
extern "C" const char* host_launch(void (*kernel)(void**, void*), void** bound, void* block, const int grid[3],
                                   int workgroup_size, int subgroup_size) {
  body = kernel, buffers = bound, scalars = block, fault = nullptr;
  thread_count = workgroup_size, lane_count = subgroup_size;
  int* const at = host_workgroup;
  for (at[2] = 0; at[2] < grid[2]; at[2]++)
    for (at[1] = 0; at[1] < grid[1]; at[1]++)
      for (at[0] = 0; at[0] < grid[0]; at[0]++) run_workgroup();
  return fault;
}

// Kernels are built with the sanitizer, which calls these.
#define UNDEFINED(name) \
  extern "C" void __ubsan_handle_##name##_minimal() { host_fault("undefined behaviour: " #name); }
UNDEFINED(add_overflow)
UNDEFINED(sub_overflow)
UNDEFINED(mul_overflow)
UNDEFINED(negate_overflow)
UNDEFINED(divrem_overflow)
UNDEFINED(shift_out_of_bounds)
UNDEFINED(float_cast_overflow)
UNDEFINED(invalid_builtin)
UNDEFINED(type_mismatch)
