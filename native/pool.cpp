#include "pool.h"

#if defined(_WIN32)
#include <process.h>
#else
#include <sched.h>
#include <signal.h>
#include <unistd.h>
#endif

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <thread>
#include <vector>

#include "args.h"
#include "float_mode.h"

namespace tokenloom {
namespace {

// Long enough to bridge the Python work between two steps.
constexpr auto kSpinTime = std::chrono::milliseconds(1);
constexpr int kSpinsPerYield = 256;

void relax() {
#if defined(__x86_64__)
  _mm_pause();
#else
  asm volatile("yield");
#endif
}

// Narrows this thread's affinity to `cpus`. It is never widened, since a forked child may have been given other CPUs.
void keep_to([[maybe_unused]] const std::vector<int>& cpus) {
#if defined(__linux__)
  if (cpus.empty()) return;
  cpu_set_t allowed[8], kept[8] = {};  // for the 8,192 CPUs that Linux can have
  if (sched_getaffinity(0, sizeof allowed, allowed) != 0) return;
  for (int cpu : cpus) {
    if (CPU_ISSET_S(cpu, sizeof allowed, allowed)) CPU_SET_S(cpu, sizeof kept, kept);
  }
  sched_setaffinity(0, sizeof kept, kept);  // an empty set is refused, and changes nothing
#endif
}

// Ctrl-C belongs to the caller's thread. Windows starts a thread of its own for it.
void leave_interrupts() {
#if !defined(_WIN32)
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
#endif
}

// Keeps the memory bus busy between jobs. The addresses may be stale, which does no harm to a prefetch.
class Idler {
 public:
  void aim(const Forecast& forecast) {
    if (forecast.streams[0] != forecast_.streams[0]) done_ = 0;
    forecast_ = forecast;
  }

  // Spins for a few microseconds at most, and tells whether `ready` came true.
  template <class Ready>
  bool spin(const Ready& ready) {
    for (int i = 0; i < kSpinsPerYield; ++i) {
      if (ready()) return true;
      done_ < forecast_.bytes ? fetch() : relax();
    }
    return false;
  }

 private:
  void fetch() {
    for (const size_t end = done_ + 256; done_ < end; done_ += 64) {
      for (uintptr_t stream : forecast_.streams)
        __builtin_prefetch(reinterpret_cast<const void*>(stream + done_), 0, 2);
    }
  }

  Forecast forecast_{};
  size_t done_ = 0;
};

}  // namespace

struct Pool::Crew {
  // Counting `left` down from a positive value claims task `end - left`. The job's fields are read only after a claim,
  // and rewritten only once every claim has been reported in `done`, so a late worker cannot mix two jobs.
  struct alignas(128) Share {
    std::atomic<int> left{0};
    int end = 0;
    Call call = nullptr;
    const void* task = nullptr;
    Forecast forecast{};
  };

  explicit Crew(int threads) : shares(threads) {}

  ~Crew() {
    {
      std::lock_guard lock(sleep_mutex);
      stopping = true;
    }
    wake.notify_all();
    for (std::thread& worker : workers) worker.join();
  }

  // A worker's group is the `size` workers from `first`.
  struct Seat {
    int worker, first, size;
  };

  void work(const Seat& seat, Idler& idler) {
    const auto [worker, first, size] = seat;
    const int count = static_cast<int>(shares.size());
    int finished = 0;
    for (int i = 0; i < count; ++i) {
      Share& share = shares[i < size ? first + (worker - first + i) % size : (first + i) % count];
      while (share.left.load(std::memory_order_relaxed) > 0) {
        const int left = share.left.fetch_sub(1, std::memory_order_acquire);
        if (left <= 0) break;
        if (i == 0) idler.aim(share.forecast);
        share.call(share.task, share.end - left, worker);
        ++finished;
      }
    }
    if (finished) done.fetch_add(finished, std::memory_order_release);
  }

  void serve(Seat seat, const std::vector<int>& cpus) {
    keep_to(cpus);
    leave_interrupts();
    const FloatMode mode;
    const Share& own = shares[seat.worker];
    const auto called = [&] { return own.left.load() > 0 || stopping.load(std::memory_order_relaxed); };
    Idler idler;
    while (!stopping.load()) {
      work(seat, idler);
      if (idler.spin(called)) continue;
      const uint64_t seen = jobs.load();
      const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      while (!idler.spin(called) && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
      if (called()) continue;
      std::unique_lock lock(sleep_mutex);
      ++sleepers;
      wake.wait(lock, [&] { return called() || jobs.load() != seen; });
      --sleepers;
    }
  }

  std::vector<Share> shares;
  alignas(128) std::atomic<int> done{0};
  alignas(128) std::atomic<uint64_t> jobs{0};
  std::atomic<int> sleepers{0};
  alignas(128) std::atomic<bool> stopping{false};
  std::mutex caller_mutex, sleep_mutex;
  std::condition_variable wake;
  std::vector<std::thread> workers;
};

Pool::Pool(int threads, std::vector<Group> groups) : threads_(threads), groups_(std::move(groups)), owner_(getpid()) {
  require(threads >= 1 && threads <= kMaxThreads, "threads", "out of range");
  if (groups_.empty()) groups_.push_back({threads, {}});
  int64_t workers = 0;
  for (const auto& [size, cpus] : groups_) {
    require(size >= 1, "groups", "one has no workers");
    workers += size;
  }
  require(workers == threads, "groups", "do not add up to the threads");
  crew_ = std::make_unique<Crew>(threads);
}

// A forked child inherits the crew's memory without its threads, and perhaps with its locks held: it is abandoned.
Pool::~Pool() {
  if (owner_ != getpid()) static_cast<void>(crew_.release());
}

std::unique_lock<std::mutex> Pool::reserve() {
  if (owner_ != getpid()) {
    static_cast<void>(crew_.release());
    crew_ = std::make_unique<Crew>(threads_);
    owner_ = getpid();
  }
  std::unique_lock lock(crew_->caller_mutex);
  forecasts_ = {};
  int first = 0, worker = static_cast<int>(crew_->workers.size()) + 1;
  for (const auto& [size, cpus] : groups_) {
    for (; worker < first + size; ++worker) {
      crew_->workers.emplace_back(&Crew::serve, crew_.get(), Crew::Seat{worker, first, size}, cpus);
    }
    first += size;
  }
  return lock;
}

void Pool::spread(int count, Call call, const void* task) {
  Crew& crew = *crew_;
  crew.done.store(0, std::memory_order_relaxed);
  for (int worker = threads_ - 1; worker >= 0; --worker) {
    Crew::Share& share = crew.shares[worker];
    share.call = call;
    share.task = task;
    share.forecast = forecasts_.empty() ? Forecast{} : forecasts_[worker];
    share.end = first_task(count, worker + 1);
    share.left.store(share.end - first_task(count, worker), std::memory_order_release);
  }
  ++crew.jobs;
  if (crew.sleepers.load() > 0) {
    std::lock_guard lock(crew.sleep_mutex);
    crew.wake.notify_all();
  }
  Idler idler;
  crew.work({0, 0, groups_[0].first}, idler);
  while (!idler.spin([&] { return crew.done.load(std::memory_order_acquire) == count; })) std::this_thread::yield();
}

}  // namespace tokenloom
