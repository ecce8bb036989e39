// Causal attention over a paged cache.
//
// Keys are taken in spans of kSpan from position 0, and the spans' partial results are merged in order. Whether one
// task walks all the spans or each span is a task, the arithmetic is the same.
#include <atomic>
#include <cstring>
#include <optional>

#include "ops.h"

namespace tokenloom {
namespace {

constexpr int kMaxHeadDim = 4096;
constexpr int kRowsPerTask = 48;  // query rows that reuse a span while it is in cache
constexpr int kSplitTokens = 32;  // a sequence with no more tokens than this, such as a draft, gets a task per span

class Attention final : public Op {
 public:
  explicit Attention(const Args& args)
      : in_(args, "in"),
        out_(args, "out"),
        heads_(args.integer("heads", 1, 4096)),
        key_heads_(args.integer("key_heads", 1, heads_)),
        group_(heads_ / key_heads_),
        dim_(args.integer("dim", 1, kMaxHeadDim)),
        padded_dim_(round_up(dim_, kLanes)),
        partial_floats_(padded_dim_ + kLanes),
        scale_(static_cast<float>(args.real("scale", 0, 1e30))),
        element_bytes_(args.integer("element_bytes", 1, 4)),
        interleaved_(args.flag("interleaved")),
        slopes_(args.optional_array<const float>("slopes", heads_)),
        head_bytes_(kPageTokens *
                    ((dim_ + padded_dim_) * element_bytes_ + (element_bytes_ == 1 ? 2 * sizeof(float) : 0))),
        cache_(args.array<uint8_t>("cache")) {
    require(element_bytes_ != 3, "element_bytes", "must be 1, 2 or 4");
    require(heads_ % key_heads_ == 0, "key_heads", "must divide the heads");
    require(!interleaved_ || group_ == 1, "interleaved", "needs as many key heads as heads");
    require(in_.width() == (heads_ + 2 * key_heads_) * dim_ && !in_.wanted_only(), "in", "does not match the heads");
    require(out_.width() == heads_ * dim_, "out", "does not match the heads");
    if (args.has("angles")) angles_.emplace(args, "angles");
    require(!angles_ || (angles_->width() == dim_ && dim_ % 2 == 0 && !angles_->wanted_only()), "angles",
            "do not match the heads");
  }

  void run(const Context& c) override {
    check(c.batch);
    const size_t partials = plan(c.batch);
    const size_t query_floats = (static_cast<size_t>(c.batch.tokens) * heads_ * dim_ + kLanes - 1) / kLanes * kLanes;
    queries_ = reinterpret_cast<float*>(c.shared.reserve((query_floats + partials * partial_floats_) * sizeof(float)));
    partials_ = queries_ + query_floats;
    const WorkerScratch scratch = c.per_worker(2 * kRowsPerTask * partial_floats_ * sizeof(float));

    c.for_rows(c.batch.tokens, kPageTokens, [&](int row, int worker) {
      const auto after = std::upper_bound(c.batch.sequences.begin(), c.batch.sequences.end(), row,
                                          [](int r, const Sequence& s) { return r < s.row; });
      take_in(c.kernels, after[-1], row - after[-1].row, scratch.of<float>(worker));
    });
    c.pool.run(static_cast<int>(tasks_.size()), [&](int index, int worker) {
      const Task& task = tasks_[index];
      task.span < 0 ? walk_spans(c.kernels, task, scratch.of<float>(worker)) : one_span(c.kernels, task);
    });
  }

 private:
  struct Task {
    const Sequence* sequence;
    int key_head, row, rows;
    int span;         // or -1 for all
    size_t partials;  // a split task's first partial, for span 0
    size_t counter;   // counts its finished spans
  };

  void check(const Batch& batch) const {
    in_.count(batch);
    out_.count(batch);
    if (angles_) angles_->count(batch);
    require(int64_t{batch.tokens} * heads_ <= kMaxSize, "sequences", "too many tokens for one step");
    const size_t pages = cache_.size() / (head_bytes_ * key_heads_);
    for (const Sequence& s : batch.sequences) {
      for (int32_t page : s.pages.first(ceil_div(s.start + s.count, kPageTokens))) {
        require(page >= 0 && static_cast<size_t>(page) < pages, "pages", "outside the cache");
      }
    }
  }

  // Lists the tasks, and returns how many partial results the split ones need.
  size_t plan(const Batch& batch) {
    tasks_.clear();
    size_t partials = 0, counters = 0;
    for (int key_head = 0; key_head < key_heads_; ++key_head) {
      for (const Sequence& s : batch.sequences) {
        const int end = s.count * group_, begin = out_.wanted_only() ? end - s.wanted * group_ : 0;
        for (int row = begin; row < end; row += kRowsPerTask) {
          Task task{&s, key_head, row, std::min(kRowsPerTask, end - row), -1, partials, counters};
          const int spans = spans_seen(task, task.rows - 1);
          if (spans == 1 || end - begin > kSplitTokens * group_) {
            tasks_.push_back(task);
            continue;
          }
          for (task.span = 0; task.span < spans; ++task.span) tasks_.push_back(task);
          partials += static_cast<size_t>(spans) * task.rows;
          ++counters;
        }
      }
    }
    finished_.assign(counters, 0);
    return partials;
  }

  float* queries(const Sequence& s, int key_head) const {
    return queries_ + (static_cast<size_t>(s.row) * heads_ + static_cast<size_t>(key_head) * s.count * group_) * dim_;
  }

  Head head(const Sequence& s, int key_head) const {
    return {cache_.data() + key_head * head_bytes_,
            head_bytes_ * key_heads_,
            s.pages.data(),
            element_bytes_,
            dim_,
            padded_dim_,
            group_,
            s.start,
            queries(s, key_head),
            slopes_ ? slopes_ + key_head * group_ : nullptr};
  }

  // Rotates one token's queries into place, and writes its keys and values to the cache.
  void take_in(const Kernels& k, const Sequence& s, int token, float* key) const {
    const float* row = in_[s.row + token];
    const float* angles = angles_ ? (*angles_)[s.row + token] : nullptr;
    for (int h = 0; h < key_heads_; ++h) {
      const int query_at = interleaved_ ? 3 * h : h * group_, key_at = interleaved_ ? 3 * h + 1 : heads_ + h;
      const int value_at = key_at + (interleaved_ ? 1 : key_heads_);
      for (int g = 0; g < group_; ++g) {
        float* query = queries(s, h) + static_cast<size_t>(token * group_ + g) * dim_;
        k.rotate(row + (query_at + g) * dim_, query, dim_, angles, scale_);
      }
      k.rotate(row + key_at * dim_, key, dim_, angles, 1);
      k.remember(head(s, h), s.start + token, key, row + value_at * dim_);
    }
  }

  int spans_seen(const Task& t, int row) const { return (t.sequence->start + (t.row + row) / group_) / kSpan + 1; }

  // Computes the span's partial result for those of the task's rows that see it, and returns the first of them.
  int attend(const Kernels& k, const Task& t, int span, float* partials) const {
    int first = 0;
    while (spans_seen(t, first) <= span) ++first;
    k.attend(head(*t.sequence, t.key_head), span, t.row + first, t.rows - first, partials + first * partial_floats_);
    return first;
  }

  void walk_spans(const Kernels& k, const Task& t, float* merged) const {
    float* partials = merged + kRowsPerTask * partial_floats_;
    attend(k, t, 0, merged);
    for (int span = 1; span < spans_seen(t, t.rows - 1); ++span) {
      for (int row = attend(k, t, span, partials); row < t.rows; ++row) {
        k.merge(merged + row * partial_floats_, partials + row * partial_floats_, padded_dim_);
      }
    }
    conclude(k, t, merged);
  }

  // Whichever task finishes last merges them all.
  void one_span(const Kernels& k, const Task& t) {
    float* merged = partials_ + t.partials * partial_floats_;
    const size_t span_floats = static_cast<size_t>(t.rows) * partial_floats_;
    attend(k, t, t.span, merged + t.span * span_floats);
    if (__atomic_add_fetch(&finished_[t.counter], 1, __ATOMIC_ACQ_REL) < spans_seen(t, t.rows - 1)) return;
    for (int row = 0; row < t.rows; ++row) {
      float* into = merged + row * partial_floats_;
      for (int span = 1; span < spans_seen(t, row); ++span) k.merge(into, into + span * span_floats, padded_dim_);
    }
    conclude(k, t, merged);
  }

  void conclude(const Kernels& k, const Task& t, const float* merged) const {
    const Sequence& s = *t.sequence;
    const int first_row = out_.wanted_only() ? s.wanted_row - (s.count - s.wanted) : s.row;
    for (int i = 0; i < t.rows; ++i) {
      const int token = (t.row + i) / group_, h = t.key_head * group_ + (t.row + i) % group_;
      k.conclude(merged + i * partial_floats_, out_[first_row + token] + h * dim_, dim_, padded_dim_);
    }
  }

  Rows in_, out_;  // in: all queries, keys and values in turn, or (query, key, value) head by head if interleaved
  std::optional<Rows> angles_;
  int heads_, key_heads_, group_, dim_, padded_dim_, partial_floats_;
  float scale_;
  int element_bytes_;
  bool interleaved_;
  const float* slopes_;
  size_t head_bytes_;
  std::span<uint8_t> cache_;

  std::vector<Task> tasks_;
  std::vector<int> finished_;
  float *queries_ = nullptr, *partials_ = nullptr;
};

}  // namespace

std::unique_ptr<Op> make_attention(const Args& args) { return std::make_unique<Attention>(args); }

}  // namespace tokenloom
