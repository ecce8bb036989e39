// Attention over a paged cache. It is causal, except that with "ahead" a token in one of its sequence's blocks also
// sees that many later tokens of the block.
//
// Keys are taken in spans of kSpan from position 0, and the spans' partial results are merged in order. Whether one
// task walks all the spans or each span is a task, the arithmetic is the same.
#include <atomic>
#include <cstring>
#include <optional>

#include "indexer.h"
#include "ops.h"
#include "scalar_math.h"

namespace tokenloom {
namespace {

constexpr int kRowsPerTask = 48;  // query rows that reuse a span while it is in cache
constexpr int kSplitTokens = 32;  // a sequence with no more tokens than this, such as a draft, gets a task per span

// In latent attention, all heads share one key, which is also their value. Queries and keys have a second part, which
// alone is rotated. It can be far larger than the first, so an integer cache gives it a scale of its own.
struct Latent {
  Latent(const Args& args, int heads, int rank)
      : queries(args, "queries"),
        key(args, "key"),
        dim(key.width() - rank),
        padded_dim(round_up(dim, kLanes)),
        stride(queries.width() / heads),
        paired(args.flag("paired")) {
    require(dim > 0 && dim <= kMaxHeadDim && !key.wanted_only(), "key", "does not match the heads");
    require(queries.width() % heads == 0 && stride >= dim && !queries.wanted_only(), "queries", "do not match the key");
  }

  void rotate(const Kernels& k, const float* in, float* out, const float* angles, float scale) const {
    for (int i = 0; paired && i < dim; ++i) out[i / 2 + i % 2 * (dim / 2)] = in[i];
    k.rotate(paired ? out : in, out, dim, angles, scale);
  }

  Rows queries, key;  // each head ends with its rotary part
  int dim, padded_dim, stride;
  bool paired;  // neighbours rotate together
};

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
        growth_(args.has("growth") ? args.record("growth").real("rate", 0, 1e30) : 0),
        growth_period_(growth_ ? args.record("growth").integer("period", 1) : 1),
        element_bytes_(args.integer("element_bytes", 1, 4)),
        interleaved_(args.flag("interleaved")),
        gated_(args.flag("gated")),
        values_are_keys_(args.flag("values_are_keys")),
        borrows_(args.flag("borrows")),
        window_(args.has("window") ? args.integer("window", 1) : 0),
        windowed_pages_(window_ && !args.flag("keeps_all_pages")),
        ahead_(args.has("ahead") ? args.integer("ahead", 0) : 0),
        two_rotations_(args.flag("two_rotations")),
        soft_cap_(args.optional_real("soft_cap", 0)),
        query_norm_(head_norm(args, "query_norm")),
        key_norm_(head_norm(args, "key_norm")),
        value_norm_(head_norm(args, "value_norm")),
        sinks_(args.optional_array<const float>("sinks", heads_)),
        slopes_(args.optional_array<const float>("slopes", heads_)),
        bias_reach_(args.has("biases") ? args.integer("bias_reach", kLanes) : 0),
        biases_(args.optional_array<const float>("biases", size_t{2} * bias_reach_ * heads_)),
        latent_(args.has("key") ? std::optional(Latent(args, heads_, dim_)) : std::nullopt),
        head_bytes_(key_bytes(dim_) + key_bytes(latent_ ? latent_->dim : padded_dim_)),
        cache_(args.array<uint8_t>("cache")) {
    require(element_bytes_ != 3, "element_bytes", "must be 1, 2 or 4");
    require(heads_ % key_heads_ == 0, "key_heads", "must divide the heads");
    require(!interleaved_ || (group_ == 1 && !gated_ && !values_are_keys_ && !borrows_), "interleaved",
            "needs a query, a key and a value for each head");
    if (args.has("angles")) angles_.emplace(args, "angles");
    const int turned = angles_ ? angles_->width() : 0;
    if (args.has("indexer")) indexer_.emplace(args.record("indexer"), turned);
    page_bytes_ = head_bytes_ * key_heads_ + (indexer_ ? indexer_->page_bytes() : 0);
    const int cached = borrows_ || latent_ ? 0 : values_are_keys_ ? key_heads_ : 2 * key_heads_;
    require(in_.width() == (heads_ * (1 + gated_) + cached) * dim_ + (indexer_ ? indexer_->width() : 0) &&
                !in_.wanted_only(),
            "in", "does not match the heads");
    require(out_.width() == heads_ * dim_, "out", "does not match the heads");
    require(
        (latent_ ? turned == latent_->dim : turned <= dim_) && turned % 2 == 0 && !(angles_ && angles_->wanted_only()),
        "angles", "do not match the heads");
    require(!latent_ || (key_heads_ == 1 && !window_ && !borrows_ && !gated_ && !interleaved_), "key",
            "needs one plain key head");
    require(!indexer_ || (!window_ && !borrows_ && !slopes_ && !latent_), "indexer", "needs plain attention");
    require(!ahead_ || (!indexer_ && !latent_), "ahead", "needs plain attention");
    require(!biases_ || (group_ == 1 && !indexer_ && !latent_), "biases", "need a plain key head for each head");
    require(!two_rotations_ || (turned == dim_ && dim_ % 4 == 0), "two_rotations", "need a head of four equal parts");
  }

  void run(const Context& c) override {
    check(c.batch);
    if (indexer_) index(c);
    const size_t partials = plan(c.batch);
    const size_t rows = static_cast<size_t>(c.batch.tokens) * heads_;
    const size_t query_floats = rows * (padded_dim_ + (latent_ ? latent_->padded_dim : 0));
    queries_ = reinterpret_cast<float*>(c.shared.reserve((query_floats + partials * partial_floats_) * sizeof(float)));
    rotary_queries_ = queries_ + rows * padded_dim_;
    partials_ = queries_ + query_floats;
    const size_t spare_bytes = latent_ || indexer_ ? kSpan / kPageTokens * 2 * key_bytes(padded_dim_) : 0;  // a span
    const WorkerScratch scratch = c.per_worker(2 * kRowsPerTask * partial_floats_ * sizeof(float) + spare_bytes);

    c.for_rows(c.batch.tokens, kPageTokens, [&](int row, int worker) {
      const Sequence& s = c.batch.owner(row);
      float* const own = scratch.of<float>(worker);
      latent_ ? take_in_latent(c.kernels, s, row - s.row, own) : take_in(c.kernels, s, row - s.row, own);
    });
    c.pool.run(static_cast<int>(tasks_.size()), [&](int index, int worker) {
      const Task& task = tasks_[index];
      float *const merged = scratch.of<float>(worker), *const spare = merged + 2 * kRowsPerTask * partial_floats_;
      task.span < 0 ? walk_spans(c.kernels, task, merged, spare) : one_span(c.kernels, task, spare);
    });
  }

 private:
  struct Task {
    const Sequence* sequence;
    int key_head, row, rows;
    int span;             // or -1 for all
    size_t partials;      // a split task's first partial, for the first span that it sees
    size_t counter;       // counts its finished spans
    int start;            // the position of its sequence's first token, as if the keys left out had never been
    const int32_t* runs;  // those that the indexer chose, or null for all
    int horizon;          // the end of its rows' block, or 0 if they are in none
  };

  std::optional<Normaliser> head_norm(const Args& args, std::string_view name) const {
    return args.has(name) ? std::optional(Normaliser(args.record(name), dim_)) : std::nullopt;
  }

  // Of a page's keys, with their scales if they are integers. Its values take as much, once they are padded.
  size_t key_bytes(int dim) const {
    return kPageTokens *
           (element_bytes_ == 4 ? dim * sizeof(float) : round_up(dim, kLanes) * element_bytes_ + sizeof(float));
  }

  const Attender& attender(const Kernels& k) const {
    return element_bytes_ == 4 ? k.float_attention : k.integer_attention;
  }
  std::span<const int32_t> pages_of(const Sequence& s) const { return windowed_pages_ ? s.window_pages : s.pages; }
  int oldest_key(int position) const { return window_ ? std::max(0, position + 1 - window_) : 0; }

  void check(const Batch& batch) const {
    in_.count(batch);
    out_.count(batch);
    if (angles_) angles_->count(batch);
    if (latent_) latent_->queries.count(batch), latent_->key.count(batch);
    require(int64_t{batch.tokens} * heads_ <= kMaxSize, "sequences", "too many tokens for one step");
    const size_t pages = cache_.size() / page_bytes_;
    for (const Sequence& s : batch.sequences) {
      const size_t used = ceil_div(s.start + s.count, kPageTokens);
      require(pages_of(s).size() >= used, "window_pages", "too few");
      require(!biases_ || s.start + s.count <= bias_reach_ - kLanes, "biases", "too few");
      for (int32_t page : pages_of(s).first(used).subspan(oldest_key(s.start) / kPageTokens)) {
        require(page >= 0 && static_cast<size_t>(page) < pages, "pages", "outside the cache");
      }
    }
  }

  int32_t* runs_of(int row) { return runs_.data() + static_cast<size_t>(row) * indexer_->most_runs(); }

  // Caches the step's index keys, and chooses the runs of each token that cannot attend to them all.
  void index(const Context& c) {
    const Indexer::Cache cache{cache_.data() + head_bytes_ * key_heads_, page_bytes_};
    const auto own = [&](int row) { return in_[row] + in_.width() - indexer_->width(); };
    const auto angles = [&](int row) { return angles_ ? (*angles_)[row] : nullptr; };
    const auto each_token = [&](int run, auto use) {
      c.for_rows(c.batch.tokens, run, [&](int row, int worker) {
        const Sequence& s = c.batch.owner(row);
        use(s, s.start + row - s.row, row, worker);
      });
    };
    each_token(kPageTokens, [&](const Sequence& s, int position, int row, int) {
      indexer_->remember(cache, s, position, own(row), angles(row));
    });
    each_token(kPageTokens,
               [&](const Sequence& s, int position, int, int) { indexer_->finish_run(c.kernels, cache, s, position); });
    int last = 0;
    for (const Sequence& s : c.batch.sequences) last = std::max(last, s.start + s.count - 1);
    if (last < indexer_->first_sparse()) return;
    runs_.resize(static_cast<size_t>(c.batch.tokens) * indexer_->most_runs());
    while (std::ssize(span_pages_) <= indexer_->first_sparse() / kPageTokens)
      span_pages_.push_back(span_pages_.size() % (kSpan / kPageTokens));
    const WorkerScratch scratch = c.per_worker(indexer_->scratch_bytes(last));
    each_token(1, [&](const Sequence& s, int position, int row, int worker) {
      if (position < indexer_->first_sparse()) return;
      indexer_->choose(c.kernels, cache, s, position, own(row), angles(row), scratch.of<float>(worker), runs_of(row));
    });
  }

  // Returns the next token at which a block starts or ends, and the position at which this token's block ends, or 0.
  std::pair<int, int> next_boundary(const Sequence& s, int token) const {
    const auto next = std::upper_bound(s.blocks.begin(), s.blocks.end(), s.start + token);
    if (!ahead_ || next == s.blocks.end()) return {s.count, 0};
    return {*next - s.start, (next - s.blocks.begin()) % 2 ? *next : 0};
  }

  // Lists the tasks, and returns how many partial results the split ones need.
  size_t plan(const Batch& batch) {
    tasks_.clear();
    size_t partials = 0, counters = 0;
    for (int key_head = 0; key_head < key_heads_; ++key_head) {
      for (const Sequence& s : batch.sequences) {
        const int end = s.count * group_, begin = out_.wanted_only() ? end - s.wanted * group_ : 0;
        const int dense = indexer_ ? std::clamp(indexer_->first_sparse() - s.start, 0, s.count) * group_ : end;
        for (int row = begin, rows; row < end; row += rows) {
          const int token = row / group_;
          const auto [boundary, horizon] = next_boundary(s, token);
          rows = std::min({kRowsPerTask, (row < dense ? dense : (token + 1) * group_) - row, boundary * group_ - row});
          Task task{&s, key_head, row, rows, -1, partials, counters, s.start, nullptr, horizon};
          if (row >= dense) {
            task.start = indexer_->keys_seen(s.start + token) - 1 - token;
            task.runs = runs_of(s.row + token);
          }
          const int first = first_span(task, 0), spans = last_span(task, task.rows - 1) + 1 - first;
          if (spans == 1 || end - begin > kSplitTokens * group_) {
            tasks_.push_back(task);
            continue;
          }
          for (task.span = first; task.span < first + spans; ++task.span) tasks_.push_back(task);
          partials += static_cast<size_t>(spans) * task.rows;
          ++counters;
        }
      }
    }
    finished_.assign(counters, 0);
    return partials;
  }

  float* queries(const Sequence& s, int key_head) const {
    return queries_ +
           (static_cast<size_t>(s.row) * heads_ + static_cast<size_t>(key_head) * s.count * group_) * padded_dim_;
  }

  Head head(const Sequence& s, int key_head) const {
    return {cache_.data() + key_head * head_bytes_,
            page_bytes_,
            pages_of(s).data(),
            element_bytes_,
            dim_,
            padded_dim_,
            group_,
            s.start,
            queries(s, key_head),
            slopes_ ? slopes_ + key_head * group_ : nullptr,
            window_ ? window_ : kMaxSize,
            soft_cap_,
            0,
            kMaxSize,
            biases_ ? biases_ + (size_t{2} * key_head + 1) * bias_reach_ : nullptr,
            latent_.has_value()};
  }

  float* rotary_queries(const Sequence& s) const {
    return rotary_queries_ + static_cast<size_t>(s.row) * heads_ * latent_->padded_dim;
  }

  Head rotary_part(const Sequence& s) const {
    Head part = head(s, 0);
    part.cache += key_bytes(dim_);
    part.dim = latent_->dim;
    part.padded_dim = latent_->padded_dim;
    part.queries = rotary_queries(s);
    return part;
  }

  // Norms, rotates and scales one head.
  void turn(const Kernels& k, const std::optional<Normaliser>& norm, const float* in, float* out, int row,
            float scale) const {
    const int turned = angles_ ? angles_->width() : 0;
    if (norm) in = norm->apply(k, in, out);
    if (two_rotations_) {  // exchanging the middle quarters of queries and keys alike changes no score
      std::memmove(out, in, sizeof(float) * dim_);
      std::swap_ranges(out + dim_ / 4, out + dim_ / 2, out + dim_ / 2);
      in = out;
    }
    if (turned) k.rotate(in, out, turned, (*angles_)[row], scale);
    if (turned < dim_) k.rotate(in + turned, out + turned, dim_ - turned, nullptr, scale);
  }

  float query_scale(int position) const {
    return growth_ ? static_cast<float>(scale_ * (1 + growth_ * scalar::log(1 + position / growth_period_))) : scale_;
  }

  // Puts one token's queries in place, and writes its keys and values to the cache.
  void take_in(const Kernels& k, const Sequence& s, int token, float* scratch) const {
    const int row = s.row + token, query_stride = interleaved_ ? 3 : 1 + gated_;
    const float scale = query_scale(s.start + token);
    for (int h = 0; h < key_heads_; ++h) {
      for (int g = 0; g < group_; ++g) {
        float* query = queries(s, h) + static_cast<size_t>(token * group_ + g) * padded_dim_;
        // A head's rows are too far from the other heads' for the hardware to follow.
        for (int i = 0; i < padded_dim_ && token + 1 < s.count; i += kLanes)
          __builtin_prefetch(query + group_ * padded_dim_ + i, 1);
        turn(k, query_norm_, in_[row] + (h * group_ + g) * query_stride * dim_, query, row, scale);
        attender(k).prepare(head(s, h), query);
      }
      if (borrows_) continue;
      const float* key = in_[row] + (interleaved_ ? 3 * h + 1 : heads_ * query_stride + h) * dim_;
      const float* value = key + (interleaved_ ? 1 : values_are_keys_ ? 0 : key_heads_) * dim_;
      turn(k, key_norm_, key, scratch, row, 1);
      attender(k).remember(head(s, h), s.start + token, scratch,
                           value_norm_ ? value_norm_->apply(k, value, scratch + dim_) : value);
    }
  }

  void take_in_latent(const Kernels& k, const Sequence& s, int token, float* scratch) const {
    const int row = s.row + token, position = s.start + token;
    const Head first = head(s, 0), second = rotary_part(s);
    const float scale = query_scale(position), *const angles = (*angles_)[row], *const key = latent_->key[row];
    for (int h = 0; h < heads_; ++h) {
      const size_t index = static_cast<size_t>(token) * heads_ + h;
      float *const query = queries(s, 0) + index * padded_dim_, *const rotary =
                                                                    rotary_queries(s) + index * second.padded_dim;
      k.rotate(in_[row] + h * dim_, query, dim_, nullptr, scale);
      latent_->rotate(k, latent_->queries[row] + (h + 1) * latent_->stride - second.dim, rotary, angles, scale);
      attender(k).prepare(first, query);
      attender(k).prepare(second, rotary);
    }
    attender(k).remember(first, position, key_norm_ ? key_norm_->apply(k, key, scratch) : key, nullptr);
    latent_->rotate(k, key + dim_, scratch, angles, 1);
    attender(k).remember(second, position, scratch, nullptr);
  }

  int position(const Task& t, int row) const { return t.start + (t.row + row) / group_; }
  int first_span(const Task& t, int row) const { return oldest_key(position(t, row)) / kSpan; }
  int last_span(const Task& t, int row) const {
    return (t.horizon ? std::min(position(t, row) + ahead_, t.horizon - 1) : position(t, row)) / kSpan;
  }

  // Computes the span's partial result for those of the task's rows that see it, and returns their range.
  std::pair<int, int> attend(const Kernels& k, const Task& t, int span, float* partials, float* spare) const {
    int first = 0, end = t.rows;
    while (last_span(t, first) < span) ++first;
    while (first_span(t, end - 1) > span) --end;
    Head own = head(*t.sequence, t.key_head), rotary;
    if (t.horizon) own.ahead = ahead_, own.horizon = t.horizon;
    if (latent_) {
      own.rotary = &(rotary = rotary_part(*t.sequence));
      own.scratch = reinterpret_cast<uint8_t*>(spare);
    } else if (t.runs) {
      const int ratio = indexer_->ratio(), keys = std::min(kSpan, position(t, 0) + 1 - span * kSpan);
      uint8_t* const copy = reinterpret_cast<uint8_t*>(spare);
      indexer_->gather(own, std::span(t.runs + span * kSpan / ratio, ceil_div(keys, ratio)), copy, head_bytes_);
      own.cache = copy;
      own.page_bytes = head_bytes_;
      own.pages = span_pages_.data();
      own.start = t.start;
    }
    attender(k).attend(own, span, t.row + first, end - first, partials + first * partial_floats_);
    return {first, end};
  }

  void take(const Kernels& k, float* merged, const float* partial, bool is_first) const {
    is_first ? void(std::memcpy(merged, partial, sizeof(float) * partial_floats_))
             : k.merge(merged, partial, padded_dim_);
  }

  void walk_spans(const Kernels& k, const Task& t, float* merged, float* spare) const {
    float* partials = merged + kRowsPerTask * partial_floats_;
    attend(k, t, first_span(t, 0), merged, spare);
    for (int span = first_span(t, 0) + 1; span <= last_span(t, t.rows - 1); ++span) {
      for (auto [row, end] = attend(k, t, span, partials, spare); row < end; ++row) {
        take(k, merged + row * partial_floats_, partials + row * partial_floats_, span == first_span(t, row));
      }
    }
    conclude(k, t, merged);
  }

  // Whichever task finishes last merges them all.
  void one_span(const Kernels& k, const Task& t, float* spare) {
    float* merged = partials_ + t.partials * partial_floats_;
    const size_t span_floats = static_cast<size_t>(t.rows) * partial_floats_;
    const int base = first_span(t, 0);
    attend(k, t, t.span, merged + (t.span - base) * span_floats, spare);
    if (__atomic_add_fetch(&finished_[t.counter], 1, __ATOMIC_ACQ_REL) <= last_span(t, t.rows - 1) - base) return;
    for (int row = 0; row < t.rows; ++row) {
      float* into = merged + row * partial_floats_;
      for (int span = std::max(base + 1, first_span(t, row)); span <= last_span(t, row); ++span) {
        take(k, into, into + (span - base) * span_floats, span == first_span(t, row));
      }
    }
    conclude(k, t, merged);
  }

  void conclude(const Kernels& k, const Task& t, const float* merged) const {
    const Sequence& s = *t.sequence;
    const int first_row = out_.wanted_only() ? s.wanted_row - (s.count - s.wanted) : s.row;
    for (int i = 0; i < t.rows; ++i) {
      const int token = (t.row + i) / group_, h = t.key_head * group_ + (t.row + i) % group_;
      float* out = out_[first_row + token] + h * dim_;
      k.conclude(merged + i * partial_floats_, out, dim_, padded_dim_, sinks_ ? sinks_ + h : nullptr);
      if (!gated_) continue;
      k.combine({in_[s.row + token] + (2 * h + 1) * dim_, out, nullptr, out, dim_, false, Activation::sigmoid, 1});
    }
  }

  Rows in_, out_;  // in: all queries, keys and values in turn, or (query, key, value) head by head if interleaved
  std::optional<Rows> angles_;
  int heads_, key_heads_, group_, dim_, padded_dim_, partial_floats_;
  float scale_;
  double growth_;  // of the scale, with the logarithm of the periods before a query
  int growth_period_;
  int element_bytes_;
  bool interleaved_;
  bool gated_;            // each query is followed by its gates
  bool values_are_keys_;  // so the input has no values
  bool borrows_;          // another operation has filled the cache, and the input has only queries
  int window_;
  bool windowed_pages_;
  int ahead_;
  bool two_rotations_;  // each half of a head is rotated on its own
  float soft_cap_;
  std::optional<Normaliser> query_norm_, key_norm_, value_norm_;
  const float *sinks_, *slopes_;
  int bias_reach_;
  const float* biases_;             // for each head, by a key's distance: from -bias_reach_ to bias_reach_ - 1
  std::optional<Latent> latent_;    // then `in_` has only the first part of each query
  std::optional<Indexer> indexer_;  // its inputs end a row of `in_`, and its cache ends a page
  size_t head_bytes_, page_bytes_;
  std::span<uint8_t> cache_;

  std::vector<Task> tasks_;
  std::vector<int> finished_;
  std::vector<int32_t> runs_, span_pages_;  // the second puts every span in the same pages
  float *queries_ = nullptr, *rotary_queries_ = nullptr, *partials_ = nullptr;
};

}  // namespace

std::unique_ptr<Op> make_attention(const Args& args) { return std::make_unique<Attention>(args); }

}  // namespace tokenloom
