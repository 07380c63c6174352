#include "tasks.h"

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <thread>

#if defined(__x86_64__) || defined(_M_X64)
#include <emmintrin.h>
#endif

#include "lowbit.h"

namespace lowbit {
namespace {

constexpr int64_t kMaxThreads = 256, kPiecesPerThread = 64;
// The host cuts this range evenly, so each part says how many threads there are and which one this is.
constexpr int64_t kTeamRange = int64_t{1} << 30;
constexpr int kLine = 64;

std::atomic<lowbit_executor> host_executor{nullptr};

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

// A job as the team hears of it, in one atomic word. One with no threads ends the team.
struct alignas(8) Post {
  uint32_t job;
  uint16_t threads, pieces;  // no more threads than pieces
};

// The pieces taken from either end of a thread's share. Counts of an earlier job stand for none, so nobody resets them.
struct alignas(8) Taken {
  uint32_t job;
  uint16_t front, back;
};

struct alignas(kLine) Share {
  std::atomic<Taken> taken{Taken{}};

  // One of `size` pieces, or -1 if none is left.
  int64_t take(uint32_t job, int64_t size, bool from_front) {
    for (Taken seen = taken.load(std::memory_order_relaxed);;) {
      Taken next = seen.job == job ? seen : Taken{job, 0, 0};
      if (seen.job > job || next.front + next.back >= size) return -1;
      const int64_t piece = from_front ? next.front++ : size - ++next.back;
      if (taken.compare_exchange_weak(seen, next, std::memory_order_relaxed)) return piece;
    }
  }
};

struct Job {
  int64_t count;
  RangeBody body;
  const void* context;

  bool run(int64_t piece, int64_t pieces) const { return body(context, count * piece / pieces, count * (piece + 1) / pieces); }
};

// The first thread to arrive leads: it runs the body, and posts each of its jobs for the others. So the body ends
// however many of them come, and in whatever order.
struct Team {
  void (*body)(const void*);
  const void* context;
  std::atomic<bool> has_leader{false};
  alignas(kLine) std::atomic<Post> post{Post{}};
  Job job{};  // read only by a thread that holds one of its pieces, since the next job replaces it
  alignas(kLine) std::atomic<int64_t> finished{0};
  std::atomic<bool> failed{false};
  Share shares[kMaxThreads] = {};

  // A thread takes its own share in order, which keeps its reads one long stream. Then it takes what others have
  // left, from the back, so that a thread that wakes late or shares its core does not hold everyone up.
  void work(Post posted, int64_t index) {
    const int64_t threads = posted.threads, pieces = posted.pieces;
    const auto first_of = [&](int64_t owner) { return (pieces * owner + threads - 1) / threads; };
    for (int64_t turn = 0; turn < threads; ++turn) {
      const int64_t owner = (index + turn) % threads, first = first_of(owner), size = first_of(owner + 1) - first;
      int64_t done = 0;
      for (int64_t piece; (piece = shares[owner].take(posted.job, size, turn == 0)) >= 0; ++done) {
        if (!job.run(first + piece, pieces)) failed.store(true, std::memory_order_relaxed);
      }
      if (done) finished.fetch_add(done, std::memory_order_release);
      if (finished.load(std::memory_order_relaxed) == pieces || post.load(std::memory_order_relaxed).job != posted.job) return;
    }
  }
};

struct Leader {
  Team* team;  // null while recording
  int64_t threads, index;
  uint32_t jobs;
};

thread_local Leader* leader = nullptr;
thread_local bool is_in_piece = false;
thread_local lowbit_recording* recording = nullptr;

bool share_out(Leader& self, const Job& job, int64_t pieces) {
  Team& team = *self.team;
  const Post post{++self.jobs, static_cast<uint16_t>(std::min(self.threads, pieces)), static_cast<uint16_t>(pieces)};
  team.job = job;
  team.finished.store(0, std::memory_order_relaxed), team.failed.store(false, std::memory_order_relaxed);
  team.post.store(post, std::memory_order_release);
  team.work(post, self.index);
  wait_until([&] { return team.finished.load(std::memory_order_acquire) == pieces; });
  return !team.failed.load(std::memory_order_relaxed);
}

double seconds_now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

bool record(const Job& job, int64_t pieces) {
  bool succeeded = true;
  for (int64_t piece = 0; piece < pieces; ++piece) {
    const double start = seconds_now();
    succeeded &= job.run(piece, pieces);
    if (recording->count < recording->capacity) recording->pieces[recording->count] = {recording->jobs, start, seconds_now()};
    ++recording->count;
  }
  ++recording->jobs;
  return succeeded;
}

void lead(Leader self, void (*body)(const void*), const void* context) {
  leader = &self;
  body(context);
  leader = nullptr;
  if (self.team) self.team->post.store(Post{self.jobs + 1, 0, 0}, std::memory_order_release);
}

void join(int64_t begin, int64_t end, void* context) {
  Team& team = *static_cast<Team*>(context);
  const int64_t size = std::max<int64_t>(end - begin, 1), index = (begin + size / 2) / size;
  if (!team.has_leader.exchange(true)) {
    return lead({&team, std::clamp<int64_t>((kTeamRange + size / 2) / size, 1, kMaxThreads), index, 0}, team.body, team.context);
  }
  is_in_piece = true;
  for (Post post{};;) {
    const uint32_t last = post.job;
    wait_until([&] { return (post = team.post.load(std::memory_order_acquire)).job != last; });
    if (!post.threads) break;
    if (index < post.threads) team.work(post, index);
  }
  is_in_piece = false;
}

struct Buffer {
  void* memory = nullptr;
  int64_t bytes = 0;
  ~Buffer() { std::free(memory); }
};

}  // namespace

int64_t team_size() { return leader && !is_in_piece ? leader->threads : 1; }

bool run_ranges(int64_t count, int64_t grain, RangeBody body, const void* context) {
  const int64_t most_pieces = count / std::max<int64_t>(grain, 1);
  // A job that a piece starts is that thread's alone.
  if (most_pieces < 2 || is_in_piece || (leader && leader->threads == 1)) return body(context, 0, count);
  bool succeeded = false;
  with_team(true, [&] {
    const int64_t pieces = std::min(most_pieces, kPiecesPerThread * leader->threads);
    is_in_piece = true;
    succeeded = leader->team ? share_out(*leader, {count, body, context}, pieces) : record({count, body, context}, pieces);
    is_in_piece = false;
  });
  return succeeded;
}

void run_in_team(void (*body)(const void*), const void* context) {
  if (leader || is_in_piece) return body(context);
  if (recording) return lead({nullptr, recording->threads, 0, 0}, body, context);
  Team team{body, context};
  const lowbit_executor executor = host_executor.load(std::memory_order_relaxed);
  if (executor) executor(0, kTeamRange, 1, join, &team);
  // There is no host, or it failed.
  if (!team.has_leader) join(0, kTeamRange, &team);
}

void* scratch_bytes(Scratch kind, int64_t bytes) {
  thread_local Buffer buffers[static_cast<int>(Scratch::kCount)];
  Buffer& buffer = buffers[static_cast<int>(kind)];
  if (!buffer.memory || buffer.bytes < bytes) {
    std::free(buffer.memory);
    buffer.memory = std::malloc(bytes + kLine);
    buffer.bytes = bytes;
    if (!buffer.memory) return nullptr;
  }
  return static_cast<char*>(buffer.memory) + (kLine - reinterpret_cast<uintptr_t>(buffer.memory) % kLine);
}

}  // namespace lowbit

void lowbit_set_executor(lowbit_executor executor) { lowbit::host_executor = executor; }

int lowbit_record(lowbit_recording* recording) {
  if (recording && (recording->threads < 1 || recording->threads > lowbit::kMaxThreads)) return LOWBIT_BAD_SIZE;
  lowbit::recording = recording;
  return LOWBIT_OK;
}
