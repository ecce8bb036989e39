#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

namespace tokenloom {

// Memory that a worker will read first in a later job, as one stream or two.
struct Forecast {
  uintptr_t streams[2];
  size_t bytes;  // of each
};

// Runs numbered tasks on the calling thread, as worker 0, and `threads - 1` others.
//
// Each worker starts on its own run of consecutive tasks, so that it streams through memory, and then takes what the
// others have left, in its own group first. A job ends when its tasks have: a worker that never got a core holds nobody
// up.
class Pool {
 public:
  static constexpr int kMaxThreads = 1024;

  // A number of consecutive workers that share a NUMA node, and the CPUs that they keep to. The calling thread counts
  // in the first group, but its affinity is never changed.
  using Group = std::pair<int, std::vector<int>>;

  explicit Pool(int threads, std::vector<Group> groups = {});
  ~Pool();

  int threads() const { return threads_; }

  // Reserves the pool for this thread's jobs. The workers start here, and start again in a forked child.
  std::unique_lock<std::mutex> reserve();

  int64_t tasks() const { return tasks_; }  // run so far

  // The first task of a worker's own run.
  int first_task(int count, int worker) const {
    return static_cast<int>((int64_t{count} * worker + threads_ - 1) / threads_);
  }

  // After the jobs that follow, each worker fetches its forecast into cache while it has nothing to do. The span is
  // empty, or has one for each worker and lasts until the next call.
  void foresee(std::span<const Forecast> forecasts) { forecasts_ = forecasts; }

  // Calls `task(index, worker)` for every index below `count`. Tasks must not throw.
  template <class Task>
  void run(int count, const Task& task) {
    tasks_ += count;
    if (count == 1 || threads_ == 1) {
      for (int index = 0; index < count; ++index) task(index, 0);
    } else if (count > 0) {
      spread(count, [](const void* f, int index, int worker) { (*static_cast<const Task*>(f))(index, worker); }, &task);
    }
  }

 private:
  using Call = void (*)(const void* task, int index, int worker);
  struct Crew;

  void spread(int count, Call call, const void* task);

  int threads_;
  std::vector<Group> groups_;
  std::span<const Forecast> forecasts_;
  int64_t tasks_ = 0;
  int owner_;  // the process that has the crew's threads
  std::unique_ptr<Crew> crew_;
};

}  // namespace tokenloom
