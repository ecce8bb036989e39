// A product of every row.
//
// If it is a "head", and each sequence with wanted rows has a "shortlist" (a bit for each output), only the tiles that
// some shortlist marks are computed. The other outputs are kLeftOut.
#include "ops.h"
#include "product.h"

namespace tokenloom {
namespace {

constexpr float kLeftOut = -1e20f;  // finite, so that it passes through a soft cap, and a mask always leaves a token

class Linear final : public Op {
 public:
  explicit Linear(const Args& args)
      : in_(args, "in"),
        out_(args, "out"),
        residual_(out_.twin(args, "residual")),
        product_(args, in_.width()),
        head_(args.flag("head")) {
    require(!head_ || args.list("parts").size() == 1, "head", "needs one matrix");
    require(out_.width() == product_.width(), "out", "does not match the matrices");
  }

  void run(const Context& c) override {
    const int tokens = in_.count(c.batch);
    require(out_.count(c.batch) == tokens && (!residual_ || residual_->count(c.batch) == tokens), "out",
            "has other rows than the input");
    if (!tokens) return;
    product_.place(c.kernels, c.shared.reserve(product_.plan(c, tokens)));
    const WorkerScratch scratch = c.per_worker(product_.scratch_bytes());
    c.for_rows(tokens, product_.band(), [&](int token, int worker) {
      product_.prepare(c.kernels, in_[token], token, scratch.of<uint8_t>(worker));
    });
    const float* residual = residual_ ? (*residual_)[0] : nullptr;
    if (head_ && list_runs(c.batch)) {
      c.pool.run(static_cast<int>(runs_.size()), [&](int task, int worker) {
        const auto [tile, tiles] = runs_[task];
        const int gap = task ? (runs_[task - 1].tile + runs_[task - 1].tiles) * kLanes : 0;
        for (int row = 0; row < tokens; ++row) {
          for (int i = gap, end = std::min(tile * kLanes, out_.width()); i < end; ++i) out_[row][i] = kLeftOut;
        }
        if (tiles) product_.compute_tiles(c.kernels, tile, tiles, out_[0], residual, scratch.of<uint8_t>(worker));
      });
      return;
    }
    c.pool.run(product_.tasks(), [&](int task, int worker) {
      product_.compute(c.kernels, task, out_[0], residual, scratch.of<uint8_t>(worker));
    });
  }

  std::vector<Forecast> forecast(const Pool& pool) override { return product_.forecast(pool); }

 private:
  struct Run {
    int tile, tiles;
  };

  // Lists the runs of marked tiles, and then an empty one at the end. False if the whole product is needed.
  bool list_runs(const Batch& batch) {
    const auto whole = [](const Sequence& s) { return s.wanted && !s.args->has("shortlist"); };
    if (std::any_of(batch.sequences.begin(), batch.sequences.end(), whole)) return false;
    const int tiles = ceil_div(out_.width(), kLanes);
    marks_.assign(tiles, 0);
    for (const Sequence& s : batch.sequences) {
      if (!s.wanted) continue;
      const uint16_t* bits = s.args->array<const uint16_t>("shortlist", tiles).data();
      for (int tile = 0; tile < tiles; ++tile) marks_[tile] |= bits[tile];
    }
    runs_.clear();
    for (int tile = 0; tile < tiles; ++tile) {
      if (!marks_[tile]) continue;
      if (!tile || !marks_[tile - 1] || runs_.back().tiles == kStripTiles) runs_.push_back({tile, 0});
      ++runs_.back().tiles;
    }
    runs_.push_back({tiles, 0});
    return true;
  }

  Rows in_, out_;
  std::optional<Rows> residual_;
  Product product_;
  bool head_;
  std::vector<uint16_t> marks_;  // a bit for each row of each tile
  std::vector<Run> runs_;
};

}  // namespace

std::unique_ptr<Op> make_linear(const Args& args) { return std::make_unique<Linear>(args); }

}  // namespace tokenloom
