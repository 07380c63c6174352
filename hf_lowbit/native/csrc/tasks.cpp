#include "tasks.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>

#include "lowbit.h"

namespace lowbit {
namespace {

constexpr int64_t kMaxPieces = 256;

std::atomic<lowbit_executor> host_executor{nullptr};

struct Job {
  int64_t count, pieces;
  RangeBody body;
  const void* context;
  std::atomic<bool> succeeded{true};
  std::atomic<bool> taken[kMaxPieces] = {};

  bool run_if_free(int64_t piece) {
    if (taken[piece].load(std::memory_order_relaxed) || taken[piece].exchange(true, std::memory_order_relaxed)) {
      return false;
    }
    if (!body(context, count * piece / pieces, count * (piece + 1) / pieces)) succeeded = false;
    return true;
  }
};

// A thread takes its own share in order, which keeps its reads one long stream. Then it takes what others have
// left, from the back, so that a thread that wakes late or shares its core does not hold everyone up.
void work(int64_t begin, int64_t end, void* context) {
  Job& job = *static_cast<Job*>(context);
  for (int64_t piece = begin; piece < end; ++piece) job.run_if_free(piece);
  for (int64_t back = 1; back <= job.pieces - (end - begin); ++back) {
    job.run_if_free((begin - back + job.pieces) % job.pieces);
  }
}

struct Buffer {
  void* memory = nullptr;
  int64_t bytes = 0;
  ~Buffer() { std::free(memory); }
};

}  // namespace

bool run_ranges(int64_t count, int64_t grain, RangeBody body, const void* context) {
  const int64_t pieces = std::min(kMaxPieces, count / std::max<int64_t>(grain, 1));
  const lowbit_executor executor = host_executor.load(std::memory_order_relaxed);
  if (pieces < 2 || !executor) return body(context, 0, count);
  Job job{count, pieces, body, context};
  // Should the host fail to run some share, this thread does it.
  if (executor(0, pieces, 1, work, &job) != 0) work(0, pieces, &job);
  return job.succeeded;
}

void* scratch(Scratch kind, int64_t bytes) {
  constexpr uintptr_t kAlignment = 64;
  thread_local Buffer buffers[static_cast<int>(Scratch::kCount)];
  Buffer& buffer = buffers[static_cast<int>(kind)];
  if (!buffer.memory || buffer.bytes < bytes) {
    std::free(buffer.memory);
    buffer.memory = std::malloc(bytes + kAlignment);
    buffer.bytes = bytes;
    if (!buffer.memory) return nullptr;
  }
  return static_cast<char*>(buffer.memory) + (kAlignment - reinterpret_cast<uintptr_t>(buffer.memory) % kAlignment);
}

}  // namespace lowbit

void lowbit_set_executor(lowbit_executor executor) { lowbit::host_executor = executor; }
