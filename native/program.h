// A program is a flat list of operations over memory that the caller owns. Running it once is one step.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "args.h"
#include "kernels.h"
#include "matrix.h"
#include "pool.h"

namespace tokenloom {

constexpr int kAxes = 3;

// `count` new tokens from position `start`, of which the last `wanted` need logits.
struct Sequence {
  const Args* args;
  std::span<const int32_t> tokens;  // from position 0
  std::span<const int32_t> pages, window_pages;
  int state_from, state_to, state_after;  // as backends.Work has them
  int start, count, wanted;
  int adapter;          // or -1
  int row, wanted_row;  // its first row among all the step's tokens, and among the wanted ones

  std::span<const int32_t> blocks;     // the start and end of each run of tokens that may see one another, in order
  std::span<const int32_t> positions;  // if not empty, each new token's place on kAxes axes, for rotary embeddings
  std::span<const Args> insets;        // rows that come from outside: see ops/ports.cpp
  int tap;                             // the port whose rows it wants, or -1
};

// The ragged batch of one step.
struct Batch {
  explicit Batch(const Args& step);

  const Sequence& owner(int row) const;

  std::vector<Sequence> sequences;
  int tokens = 0, wanted = 0;
};

// A float32 buffer with a row for each token of the step, or for each wanted one.
class Rows {
 public:
  Rows(const Args& args, std::string_view name);

  std::optional<Rows> twin(const Args& args, std::string_view name) const;  // if there is one. It must be as wide

  int width() const { return width_; }
  int count(const Batch& batch) const;  // rows in use; refuses a step that they do not fit
  float* operator[](int row) const { return data_.data() + static_cast<size_t>(row) * width_; }
  bool wanted_only() const { return wanted_only_; }

 private:
  std::span<float> data_;
  int width_;
  bool wanted_only_;
};

// RMS norm of `width` values, or layer norm when centred.
class Normaliser {
 public:
  Normaliser(const Args& args, int width)
      : width_(width),
        weight_(args.array<const float>("weight", width).data()),
        bias_(args.optional_array<const float>("bias", width)),
        epsilon_(static_cast<float>(args.real("epsilon", 0, 1e30))),
        centred_(args.flag("centred")) {}

  int width() const { return width_; }
  const float* apply(const Kernels& k, const float* in, float* out) const {
    k.normalise(in, out, width_, weight_, bias_, epsilon_, centred_);
    return out;
  }

 private:
  int width_;
  const float *weight_, *bias_;
  float epsilon_;
  bool centred_;
};

// Uninitialised memory, aligned to a cache line. Growing it loses the contents.
class Scratch {
 public:
  uint8_t* reserve(size_t bytes);

 private:
  std::unique_ptr<uint8_t[]> memory_;
  size_t bytes_ = 0;
};

// One slice of scratch per worker.
struct WorkerScratch {
  uint8_t* base;
  size_t stride;

  template <class T>
  T* of(int worker) const {
    return reinterpret_cast<T*>(base + worker * stride);
  }
};

// What an operation may use while it runs. Scratch is valid until the operation returns.
struct Context {
  const Kernels& kernels;
  Pool& pool;
  const Batch& batch;
  Scratch &shared, &private_;

  WorkerScratch per_worker(size_t bytes) const {
    const size_t stride = (bytes + 127) / 128 * 128;
    return {private_.reserve(stride * pool.threads()), stride};
  }

  // Calls `each(row, worker)` for every row, in runs long enough to be worth handing to another core.
  template <class Each>
  void for_rows(int count, int run, const Each& each) const {
    pool.run(ceil_div(count, run), [&](int task, int worker) {
      for (int row = task * run; row < std::min(count, (task + 1) * run); ++row) each(row, worker);
    });
  }
};

// An operation checks what is fixed when it is made, and what depends on the step before it touches memory.
class Op {
 public:
  virtual ~Op() = default;
  virtual void run(const Context& context) = 0;

  // What each worker reads first in a step of one token, if that is enough to be worth fetching early.
  virtual std::vector<Forecast> forecast(const Pool&) { return {}; }
};

class Program {
 public:
  Program(std::shared_ptr<Pool> pool, const Kernels& kernels) : pool_(std::move(pool)), kernels_(kernels) {}

  void add(const std::string& name, const Args& args);
  void run(const Args& step);  // fills the step's "tasks", if it has them, with how many each operation made

 private:
  struct Entry {
    std::unique_ptr<Op> op;
    size_t next_forecast;  // of a later operation. One past the last means the first, in the next step
  };

  std::shared_ptr<Pool> pool_;
  const Kernels& kernels_;
  std::vector<Entry> entries_;
  std::vector<std::vector<Forecast>> forecasts_;  // of the operations that make one
  Scratch shared_, private_;
};

}  // namespace tokenloom
