// A mixture of experts. Tokens are grouped by expert, so each chosen expert is read once and the others not at all.
#include <cmath>
#include <cstring>

#include "ops.h"
#include "product.h"

namespace tokenloom {
namespace {

constexpr int kMaxExperts = 4096;
constexpr int kRowsPerTask = 16;

// Weighs experts by the sigmoids of their scores, and ranks them by those plus a bias. A group of experts ranks by the
// sum of its two best, and only the best groups' experts can be chosen.
struct SigmoidRouting {
  SigmoidRouting(const Args& args, int experts, int chosen)
      : bias(args.optional_array<const float>("bias", experts)),
        groups(args.integer("groups", 1, experts)),
        chosen_groups(args.integer("chosen_groups", 1, groups)),
        size(experts / groups),
        scale(args.real("scale", 0, 1e30)),
        epsilon(args.real("epsilon", 0, 1e30)) {
    require(experts % groups == 0 && (chosen_groups == groups || size > 1), "groups", "do not divide the experts");
    require(chosen <= chosen_groups * size, "chosen_groups", "hold too few experts");
  }

  // `ranks` has room for the groups' after the experts'.
  void rank(const Kernels& k, const float* scores, float* weights, float* ranks) const {
    const int experts = groups * size;
    k.combine({scores, nullptr, nullptr, weights, experts, false, Activation::sigmoid, 1});
    k.combine({weights, nullptr, bias, ranks, experts, false, Activation::none, 1});
    if (chosen_groups == groups) return;
    float* const sums = ranks + experts;
    for (int group = 0; group < groups; ++group) {
      float best = -INFINITY, second = -INFINITY;
      for (float rank : std::span(ranks + group * size, size)) {
        second = std::max(second, std::min(best, rank));
        best = std::max(best, rank);
      }
      sums[group] = best + second;
    }
    for (int group = 0; group < groups; ++group) {
      int better = 0;
      for (int other = 0; other < groups; ++other)
        better += sums[other] > sums[group] || (sums[other] == sums[group] && other < group);
      if (better >= chosen_groups) std::fill_n(ranks + group * size, size, -INFINITY);
    }
  }

  const float* bias;
  int groups, chosen_groups, size;
  double scale, epsilon;  // of every weight, and added to the sum that normalises them
};

class Experts final : public Op {
 public:
  explicit Experts(const Args& args)
      : in_(args, "in"),
        scores_(args, "scores"),
        out_(args, "out"),
        residual_(out_.twin(args, "residual")),
        chosen_(args.integer("chosen", 1, scores_.width())),
        normalised_(args.flag("normalised")),
        scales_(args.optional_array<const float>("scales", scores_.width())) {
    require(scores_.width() <= kMaxExperts && std::ssize(args.list("experts")) == scores_.width(), "experts",
            "do not match the scores");
    if (args.has("sigmoid")) sigmoid_.emplace(args.record("sigmoid"), scores_.width(), chosen_);
    for (const Args& each : args.list("experts")) {
      Product up(each.record("up"), in_.width()), down(each.record("down"), up.width());
      require(down.width() == out_.width(), "out", "does not match the experts");
      inner_ = std::max(inner_, up.width());
      experts_.push_back({{std::move(up), std::move(down)}});
    }
  }

  void run(const Context& c) override {
    const int tokens = in_.count(c.batch);
    require(out_.count(c.batch) == tokens && scores_.count(c.batch) == tokens &&
                (!residual_ || residual_->count(c.batch) == tokens),
            "out", "has other rows than the input");
    require(int64_t{tokens} * chosen_ <= kMaxSize, "sequences", "too many tokens for one step");
    if (!tokens) return;
    picks_.resize(tokens * chosen_);
    const WorkerScratch weights = c.per_worker(3 * scores_.width() * sizeof(float));
    c.for_rows(tokens, kRowsPerTask,
               [&](int token, int worker) { route(c.kernels, token, weights.of<float>(worker)); });
    group();
    uint8_t* const operands = plan(c);
    groups_[kUp].run(
        c, operands, [&](int busy, int i) { return in_[tokens_[busy_[busy]->first + i]]; },
        [&](int busy) { return result(*busy_[busy], kUp, 0); });
    groups_[kDown].run(
        c, operands, [&](int busy, int i) { return result(*busy_[busy], kUp, i); },
        [&](int busy) { return result(*busy_[busy], kDown, 0); });
    c.for_rows(tokens, kRowsPerTask, [&](int token, int) { add_up(c.kernels, token); });
  }

 private:
  enum Half { kUp, kDown };

  struct Expert {
    Product products[2];
    int first = 0, count = 0;  // its run of `tokens_`
  };

  struct Pick {
    int expert, place;  // among the expert's tokens
    float weight;
  };

  // Leaves the token's picks in the order of their experts. Ties go to the lowest, and NaN reaches the weights.
  void route(const Kernels& k, int token, float* weights) {
    const float *const scores = scores_[token], *const ranks = sigmoid_ ? weights + scores_.width() : scores;
    if (sigmoid_) sigmoid_->rank(k, scores, weights, weights + scores_.width());
    Pick* const picks = picks_.data() + token * chosen_;
    for (int expert = 0; expert < scores_.width(); ++expert) {
      int at = std::min(expert, chosen_);
      for (; at > 0 && ranks[expert] > ranks[picks[at - 1].expert]; --at) {
        if (at < chosen_) picks[at] = picks[at - 1];
      }
      if (at < chosen_) picks[at].expert = expert;
    }
    std::sort(picks, picks + chosen_, [](const Pick& a, const Pick& b) { return a.expert < b.expert; });
    const double all = sigmoid_ ? 1 : k.weigh(scores, scores_.width(), k.peak(scores, scores_.width()), 1, weights);
    double theirs = sigmoid_ ? sigmoid_->epsilon : 0;
    for (const Pick& pick : std::span(picks, chosen_)) theirs += weights[pick.expert];
    for (Pick& pick : std::span(picks, chosen_)) {
      const double scale = (scales_ ? scales_[pick.expert] : 1) * (sigmoid_ ? sigmoid_->scale : 1);
      pick.weight = static_cast<float>(weights[pick.expert] / (normalised_ ? theirs : all) * scale);
    }
  }

  void group() {
    for (Expert& e : experts_) e.count = 0;
    for (Pick& pick : picks_) pick.place = experts_[pick.expert].count++;
    busy_.clear();
    int first = 0;
    for (Expert& e : experts_) {
      e.first = std::exchange(first, first + e.count);
      if (e.count) busy_.push_back(&e);
    }
    tokens_.resize(picks_.size());
    for (int i = 0; i < std::ssize(picks_); ++i)
      tokens_[experts_[picks_[i].expert].first + picks_[i].place] = i / chosen_;
  }

  // The two halves' operands take turns in the same memory, and their results follow it.
  uint8_t* plan(const Context& c) {
    for (Half half : {kUp, kDown}) {
      groups_[half].clear();
      for (Expert* e : busy_) groups_[half].add(c, e->products[half], e->count);
    }
    const size_t operand_bytes = std::max(groups_[kUp].operand_bytes(), groups_[kDown].operand_bytes());
    uint8_t* memory = c.shared.reserve(operand_bytes + sizeof(float) * picks_.size() * (inner_ + out_.width()));
    results_[kUp] = reinterpret_cast<float*>(memory + operand_bytes);
    results_[kDown] = results_[kUp] + picks_.size() * inner_;
    return memory;
  }

  float* result(const Expert& e, Half half, int place) const {
    const size_t room = half == kUp ? inner_ : out_.width(), width = e.products[half].width();
    return results_[half] + e.first * room + place * width;
  }

  void add_up(const Kernels& k, int token) const {
    const float* sum = residual_ ? (*residual_)[token] : nullptr;
    for (const Pick& pick : std::span(picks_).subspan(token * chosen_, chosen_)) {
      const float* own = result(experts_[pick.expert], kDown, pick.place);
      k.combine({&pick.weight, own, sum, out_[token], out_.width(), true, Activation::none, 1});
      sum = out_[token];
    }
  }

  Rows in_, scores_, out_;
  std::optional<Rows> residual_;
  int chosen_, inner_ = 0;
  bool normalised_;  // the chosen weights sum to 1, before any scale
  const float* scales_;
  std::optional<SigmoidRouting> sigmoid_;  // or else a softmax weighs them
  std::vector<Expert> experts_;

  std::vector<Pick> picks_;  // [tokens][chosen]
  std::vector<int> tokens_;  // expert by expert
  std::vector<Expert*> busy_;
  ProductGroup groups_[2];
  float* results_[2] = {};
};

}  // namespace

std::unique_ptr<Op> make_experts(const Args& args) { return std::make_unique<Experts>(args); }

}  // namespace tokenloom
