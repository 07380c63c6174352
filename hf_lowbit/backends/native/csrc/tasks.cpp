#include "tasks.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <thread>
#include <utility>

#if defined(__x86_64__) || defined(_M_X64)
#include <emmintrin.h>
#endif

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

template <class Condition>
void wait_until(const Condition& is_met) {
  constexpr int kSpins = 1000;
  for (int spin = 0; !is_met(); spin += spin < kSpins) {
    // The thread that is waited for may need this very core.
    if (spin == kSpins) std::this_thread::yield();
#if defined(__x86_64__) || defined(_M_X64)
    _mm_pause();
#endif
  }
}

// The first thread to arrive leads: it runs the body, and posts each of its jobs for the others. So the body ends
// however many of them come, and in whatever order.
struct Team {
  void (*body)(const void*);
  const void* context;
  std::atomic<bool> has_leader{false}, is_over{false};
  std::atomic<Job*> job{nullptr};
  std::atomic<int64_t> posted{0}, helping{0};
};

// A thread's share of every job, out of kMaxPieces.
struct Member {
  Team* team;
  int64_t begin, end;

  void work_on(Job& job) const { work(begin * job.pieces / kMaxPieces, end * job.pieces / kMaxPieces, &job); }
};

thread_local const Member* leader = nullptr;

void lead(Job& job) {
  // A job that one of its pieces starts is that thread's alone.
  const Member* self = std::exchange(leader, nullptr);
  Team& team = *self->team;
  team.job = &job, ++team.posted;
  self->work_on(job);
  team.job = nullptr;
  wait_until([&] { return team.helping == 0; });
  leader = self;
}

void join(int64_t begin, int64_t end, void* context) {
  Team& team = *static_cast<Team*>(context);
  const Member self{&team, begin, end};
  if (!team.has_leader.exchange(true)) {
    leader = &self;
    team.body(team.context);
    leader = nullptr, team.is_over = true;
  }
  for (int64_t seen = 0; !team.is_over;) {
    wait_until([&] { return team.posted != seen || team.is_over; });
    seen = team.posted, ++team.helping;
    if (Job* job = team.job) self.work_on(*job);
    --team.helping;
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
  if (leader) lead(job);
  // Should the host fail to run some share, this thread does it.
  else if (executor(0, pieces, 1, work, &job) != 0) work(0, pieces, &job);
  return job.succeeded;
}

void run_in_team(void (*body)(const void*), const void* context) {
  Team team{body, context};
  const lowbit_executor executor = host_executor.load(std::memory_order_relaxed);
  if (!executor || executor(0, kMaxPieces, 1, join, &team) != 0) join(0, kMaxPieces, &team);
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
