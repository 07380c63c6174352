// Stands in for torch's threads.
#pragma once

#include <thread>
#include <vector>

#include "lowbit.h"

inline int64_t host_threads = 2;

inline int32_t on_host_threads(int64_t begin, int64_t end, int64_t, lowbit_task task, void* context) {
  // As with OpenMP, a call from within another runs on its own thread alone.
  static thread_local bool is_nested = false;
  if (is_nested) return task(begin, end, context), 0;
  const auto run = [&](int64_t first, int64_t last) { is_nested = true, task(first, last, context), is_nested = false; };
  const auto edge = [&](int64_t index) { return begin + (end - begin) * index / host_threads; };
  std::vector<std::thread> others;
  for (int64_t index = 1; index < host_threads; ++index) others.emplace_back(run, edge(index), edge(index + 1));
  run(begin, edge(1));
  for (std::thread& other : others) other.join();
  return 0;
}
