// Spreads work over the host's threads, and lends each thread scratch memory.
#pragma once

#include <cstdint>

namespace lowbit {

using RangeBody = bool (*)(const void* context, int64_t begin, int64_t end);

bool run_ranges(int64_t count, int64_t grain, RangeBody body, const void* context);

// Calls body(begin, end) over 0 to `count`, in pieces of at least `grain`. False if any call returned false.
template <class Body>
bool parallel_for(int64_t count, int64_t grain, const Body& body) {
  const RangeBody call = [](const void* context, int64_t begin, int64_t end) -> bool {
    return (*static_cast<const Body*>(context))(begin, end);
  };
  return run_ranges(count, grain, call, &body);
}

void run_in_team(void (*body)(const void*), const void* context);

// Runs the body, on any one thread, and keeps the others awake for its calls of `parallel_for`. Once a second thread of
// the host has used torch, as a streamer's does, OpenMP lets its workers sleep after every loop.
template <class Body>
void with_team(const Body& body) {
  run_in_team([](const void* context) { (*static_cast<const Body*>(context))(); }, &body);
}

enum class Scratch { kPanels, kTask, kLayer, kCount };

// Memory of the calling thread, aligned to a cache line and valid until it asks for the same kind again.
// Null if there is none to be had.
void* scratch(Scratch kind, int64_t bytes);

}  // namespace lowbit
