// Runs jobs on threads, each with a worker that lives in its own share of the workspace.
#pragma once

#include <atomic>
#include <cfenv>

#if !defined(_OPENMP)
#include <thread>
#include <vector>
#endif

#include "rows.h"

namespace natten {

// Hands out aligned pieces of a buffer. Without a buffer it only adds up their sizes.
class Arena {
 public:
  static constexpr int64_t kAlignment = 128;

  explicit Arena(char* buffer = nullptr) : buffer(buffer) {}

  template <typename T>
  T* take(int64_t count) {
    char* piece = buffer ? buffer + used : nullptr;
    used += round_up(count * sizeof(T), kAlignment);
    return reinterpret_cast<T*>(piece);
  }

  bool has_buffer() const { return buffer; }
  int64_t size() const { return used; }

 private:
  char* buffer;
  int64_t used = 0;
};

// Calls work() on up to `threads` threads at once, the caller's among them.
template <typename Work>
void run_on_threads(int threads, Work work) {
  if (threads == 1) return work();
  // All compute in the caller's floating-point mode, or flushing subnormals would depend on the thread.
  std::fenv_t mode;
  std::fegetenv(&mode);
  const auto work_in_mode = [&] {
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&mode);
    work();
    std::fesetenv(&own);
  };
#if defined(_OPENMP)
#pragma omp parallel num_threads(threads)
  work_in_mode();
#else
  std::vector<std::thread> helpers;
  try {
    while (int(helpers.size()) < threads - 1) helpers.emplace_back(work_in_mode);
  } catch (const std::exception&) {
    // The threads that did start take all the jobs.
  }
  work();
  for (std::thread& helper : helpers) helper.join();
#endif
}

// Each thread constructs Worker(arguments..., arena), which must not touch the memory that it takes.
template <typename Worker>
class Crew {
 public:
  template <typename... Arguments>
  Crew(Arena& workspace, int threads, const Arguments&... arguments) : threads(threads) {
    Arena measured;
    const Worker unused(arguments..., measured);
    share = measured.size();
    scratch = workspace.take<char>(share * threads);
  }

  // Calls job(worker, index) once for each index.
  template <typename Job, typename... Arguments>
  void run(int64_t jobs, Job job, const Arguments&... arguments) const {
    std::atomic<int64_t> next_share{0}, next_job{0};
    run_on_threads(threads, [&] {
      Arena arena(scratch + share * next_share++);
      Worker worker(arguments..., arena);
      // Neighbouring jobs share cache lines and keys, so they go out in runs, which shrink towards the end.
      for (int64_t first = next_job; first < jobs; first = next_job) {
        const int64_t end = first + 1 + (jobs - first) / (8 * threads);
        if (!next_job.compare_exchange_weak(first, end)) continue;
        for (int64_t index = first; index < end; ++index) job(worker, index);
      }
    });
  }

 private:
  const int threads;
  int64_t share;
  char* scratch;
};

}  // namespace natten
