// Operations that measure the machine's limits.
#include <atomic>

#include "ops.h"

namespace tokenloom {
namespace {

// Sums a region's words as fast as the pool can read them, to measure memory bandwidth.
class ReadMemory final : public Op {
 public:
  explicit ReadMemory(const Args& args)
      : data_(args.array<const uint8_t>("data")),
        sum_(args.array<uint32_t>("sum", 1).data()),
        streams_(args.integer("streams", 1, 16)) {
    require(data_.size() % kTaskBytes == 0 && data_.size() / kTaskBytes <= kMaxSize, "data", "must be whole MiB");
    require(kTaskBytes % streams_ == 0, "streams", "must be a power of two");
  }

  void run(const Context& c) override {
    std::atomic<uint32_t> sum{0};
    c.pool.run(static_cast<int>(data_.size() / kTaskBytes), [&](int task, int) {
      sum += c.kernels.read_memory(data_.data() + task * kTaskBytes, kTaskBytes, streams_);
    });
    *sum_ = sum;
  }

 private:
  static constexpr size_t kTaskBytes = 1 << 20;
  std::span<const uint8_t> data_;
  uint32_t* sum_;
  int streams_;
};

// Keeps every thread multiplying in its registers, and counts the multiply-adds.
class Exercise final : public Op {
 public:
  explicit Exercise(const Args& args)
      : count_(args.array<int64_t>("count", 1).data()),
        rounds_(args.integer("rounds", 1)),
        integers_(args.flag("integers")) {}

  void run(const Context& c) override {
    std::atomic<int64_t> count{0};
    const Multiplier& multiplier = integers_ ? c.kernels.integers : c.kernels.floats;
    c.pool.run(16 * c.pool.threads(), [&](int, int) { count += multiplier.exercise(rounds_); });
    *count_ = count;
  }

 private:
  int64_t* count_;
  int rounds_;
  bool integers_;
};

}  // namespace

std::unique_ptr<Op> make_exercise(const Args& args) { return std::make_unique<Exercise>(args); }
std::unique_ptr<Op> make_read_memory(const Args& args) { return std::make_unique<ReadMemory>(args); }

}  // namespace tokenloom
