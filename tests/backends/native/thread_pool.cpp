// The thread pool alone, for ThreadSanitizer. Plain memory passes from job to job, so a missing barrier is a race.
#include <algorithm>
#include <cstdio>

#include "host_threads.h"
#include "tasks.h"

using namespace lowbit;

namespace {

// Each job reads what other threads wrote in the one before, and must visit each item once.
bool run_jobs(int64_t jobs) {
  bool right = true;
  for (const int64_t count : {1, 2, 5, 33, 3000}) {
    std::vector<int64_t> before(count), after(count);
    for (int64_t job = 1; job <= jobs; ++job) {
      std::fill(after.begin(), after.end(), 0);
      const bool fails = job % 7 == 0;
      right &= fails != parallel_for(count, 1, [&](int64_t begin, int64_t end) {
        // A job within a piece.
        parallel_for(end - begin, 1, [&](int64_t first, int64_t last) {
          for (int64_t i = begin + first; i < begin + last; ++i) after[i] += before[count - 1 - i] + 1;
          return true;
        });
        return !fails || end < count;
      });
      right &= std::count(after.begin(), after.end(), job) == count;
      before.swap(after);
    }
  }
  return right;
}

bool run_in_teams() {
  bool right = true;
  for (int team = 0; team < 3; ++team) with_team(true, [&] { right &= run_jobs(20); });
  return right;
}

}  // namespace

int main() {
  lowbit_set_executor(on_host_threads);
  for (const int64_t count : {1, 2, 7, 16}) {
    host_threads = count;
    // A server's threads call in at once.
    bool other_is_right = false;
    std::thread other([&] { other_is_right = run_in_teams(); });
    const bool is_right = run_jobs(7) && run_in_teams();
    other.join();
    if (!is_right || !other_is_right) return 1;
    std::printf("checked %d\n", static_cast<int>(count));
  }
}
