// Turns each wanted row of logits into a token, or scores the token that is known to follow.
//
// A sequence with "ids" takes part. Each of its wanted rows gets 1 + 2 * top slots there and in "logprobs":
// the drawn token, then the model's likeliest, then the likeliest after the filters. Without "sampling", the one
// "drawn" token is the next of the sequence's own. Without "logprobs", none are worked out. "allowed" is a
// mask for each wanted row, all of one length. A "tally" stands in for the first of the tokens before them.
// "adjusted" takes each row as it is after the mask, bias and penalties, and nothing is then drawn.
#include <optional>

#include "ops.h"
#include "sampler.h"

namespace tokenloom {
namespace {

class Sample final : public Op {
 public:
  explicit Sample(const Args& args) : logits_(args, "in") {
    require(logits_.wanted_only(), "in", "must hold the wanted rows");
  }

  void run(const Context& c) override {
    logits_.count(c.batch);
    jobs_.clear();
    for (const Sequence& s : c.batch.sequences) {
      if (s.wanted && s.args->has("ids")) add_jobs(s);
    }
    // Samplers are made here because tasks cannot allocate. A lone job runs on worker 0.
    const size_t workers = jobs_.size() > 1 ? c.pool.threads() : jobs_.size();
    while (samplers_.size() < workers) samplers_.emplace_back(c.kernels, logits_.width());
    c.pool.run(static_cast<int>(jobs_.size()), [&](int job, int worker) { work(jobs_[job], samplers_[worker]); });
  }

 private:
  struct Job {
    const float* logits;
    std::optional<SamplingOptions> options;
    History history;
    int top;
    std::span<int32_t> ids;
    float *logprobs, *adjusted;
  };

  void add_jobs(const Sequence& s) {
    const int vocabulary = logits_.width(), end = s.start + s.count;
    Job job{};
    if (s.args->has("sampling")) job.options.emplace(s.args->record("sampling"), vocabulary);
    job.top = s.args->has("logprobs") ? s.args->integer("top", 0, vocabulary) : 0;
    const size_t slots = 1 + 2 * job.top;
    const auto ids = s.args->array<int32_t>("ids", slots * s.wanted);
    float* logprobs = s.args->optional_array<float>("logprobs", slots * s.wanted);
    float* adjusted = s.args->optional_array<float>("adjusted", static_cast<size_t>(vocabulary) * s.wanted);

    require(job.options || s.tokens.size() > static_cast<size_t>(end), "tokens", "no next token to score");
    std::span<const int32_t> read;  // the tokens that serve as indices
    if (!job.options) {
      read = s.tokens.subspan(end + 1 - s.wanted, s.wanted);
    } else if (job.options->penalised()) {
      if (s.args->has("tally")) job.history.tally = Tally(s.args->record("tally"), vocabulary, end + 1 - s.wanted);
      read = s.tokens.first(end).subspan(job.history.tally.length);
    }
    for (int32_t id : read) require(id >= 0 && id < vocabulary, "tokens", "outside the vocabulary");
    std::span<const uint8_t> allowed;
    if (job.options && s.args->has("allowed")) {
      allowed = s.args->array<const uint8_t>("allowed", size_t{4} * ceil_div(vocabulary, 32) * s.wanted);
    }
    for (int i = 0; i < s.wanted; ++i) {
      if (!allowed.empty()) job.options->allowed = allowed.data() + i * (allowed.size() / s.wanted);
      job.logits = logits_[s.wanted_row + i];
      job.history.tokens = s.tokens.first(end - s.wanted + i + 1);
      job.ids = ids.subspan(i * slots, slots);
      job.logprobs = logprobs ? logprobs + i * slots : nullptr;
      job.adjusted = adjusted ? adjusted + static_cast<size_t>(i) * vocabulary : nullptr;
      jobs_.push_back(job);
    }
  }

  void work(const Job& job, Sampler& sampler) const {
    const auto listing = [&](size_t at) {
      return Listing{job.ids.subspan(at, job.top), job.logprobs ? job.logprobs + at : nullptr};
    };
    std::fill(job.ids.begin(), job.ids.end(), kNoToken);
    if (!sampler.open(job.logits)) {
      job.ids[0] = kNotFinite;
    } else if (!job.options) {
      job.ids[0] = job.history.tokens.data()[job.history.tokens.size()];
    } else if (job.adjusted) {
      std::copy_n(sampler.adjust(*job.options, job.history), logits_.width(), job.adjusted);
    } else {
      job.ids[0] = sampler.draw(*job.options, job.history, listing(1 + job.top));
    }
    if (job.logprobs && job.ids[0] >= 0) job.logprobs[0] = sampler.describe(job.ids[0], listing(1));
  }

  Rows logits_;
  std::vector<Job> jobs_;
  std::vector<Sampler> samplers_;
};

}  // namespace

std::unique_ptr<Op> make_sample(const Args& args) { return std::make_unique<Sample>(args); }

}  // namespace tokenloom
