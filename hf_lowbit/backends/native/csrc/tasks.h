// Spreads work over the host's threads, and lends each thread scratch memory.
#pragma once

#include <algorithm>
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

// The work of one item, as units that cannot be split.
struct Units {
  int64_t count, cost;
  int64_t cost_before;  // of the items before it
};

// Calls body(item, begin, end) over the `units` of all items as one job, in pieces that cost at least `grain`.
template <class Item, class Body>
bool parallel_over(Item* items, int64_t count, int64_t grain, const Body& body) {
  int64_t cost = 0, units = 0;
  for (Item* item = items; item < items + count; ++item) {
    item->units.cost_before = cost;
    cost += item->units.count * item->units.cost, units += item->units.count;
  }
  return !units || parallel_for(cost, std::max(grain, cost / units), [&](int64_t begin, int64_t end) {
    const Item* item = std::partition_point(items, items + count, [&](const Item& one) { return one.units.cost_before <= begin; }) - 1;
    bool succeeded = true;
    for (; item < items + count && item->units.cost_before < end; ++item) {
      const Units& own = item->units;
      // A unit belongs to the piece in which it starts.
      const auto unit_at = [&](int64_t place) { return std::clamp<int64_t>((place - own.cost_before + own.cost - 1) / own.cost, 0, own.count); };
      if (const int64_t first = unit_at(begin), last = unit_at(end); first < last) succeeded &= body(*item, first, last);
    }
    return succeeded;
  });
}

void run_in_team(void (*body)(const void*), const void* context);

// Runs the body, on any one thread, and keeps the others awake for its calls of `parallel_for`. Once a second thread of
// the host has used torch, as a streamer's does, OpenMP lets its workers sleep after every loop.
template <class Body>
void with_team(bool is_worth_it, const Body& body) {
  if (is_worth_it) run_in_team([](const void* context) { (*static_cast<const Body*>(context))(); }, &body);
  else body();
}

// How many threads share the caller's jobs: 1 outside a team. It may change how work is cut, but never a result.
int64_t team_size();

// The grain for work that is over in microseconds. The more threads would wait for it, the less is worth sharing.
inline int64_t light_grain(int64_t grain) { return team_size() > 4 ? grain / 4 : grain; }

enum class Scratch { kTask, kPanels, kItems, kCalls, kRoutes, kPool, kChunks, kRegisters, kCount };

// Memory of the calling thread, aligned to a cache line and valid until it asks for the same kind again.
// Null if there is none to be had.
void* scratch_bytes(Scratch kind, int64_t bytes);

template <class T>
T* scratch(Scratch kind, int64_t count) { return static_cast<T*>(scratch_bytes(kind, count * sizeof(T))); }

}  // namespace lowbit
