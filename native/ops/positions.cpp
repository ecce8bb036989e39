// The tables behind rotary embeddings and ALiBi.
#include <cmath>

#include "ops.h"
#include "scalar_math.h"

namespace tokenloom {
namespace {

// out[i] = base ^ exponents[i], in float64.
class Powers final : public Op {
 public:
  explicit Powers(const Args& args)
      : log_base_(scalar::log(args.real("base", 1e-300, 1e300))),
        exponents_(args.array<const double>("exponents")),
        out_(args.array<double>("out", exponents_.size())) {}

  void run(const Context&) override {
    for (size_t i = 0; i < exponents_.size(); ++i) {
      const double logarithm = log_base_ * exponents_[i];
      require(std::fabs(logarithm) <= 700, "exponents", "out of range");
      out_[i] = scalar::exp(logarithm);
    }
  }

 private:
  double log_base_;
  std::span<const double> exponents_;
  std::span<double> out_;
};

// Each token's cosines, then its sines. The angle is rounded to float32 first, as it was when models were trained.
// With "axes", each frequency goes by the token's place on its own axis, in the sequences that have "positions".
class Angles final : public Op {
 public:
  explicit Angles(const Args& args)
      : out_(args, "out"), magnitude_(args.optional_real("magnitude", 1)), ahead_(args.flag("ahead")) {
    const auto frequencies = args.array<const float>("frequencies");
    require(frequencies.size() * 2 == static_cast<size_t>(out_.width()) && !out_.wanted_only(), "out",
            "does not match the frequencies");
    for (float frequency : frequencies) require(std::fabs(frequency) <= 1e6f, "frequencies", "out of range");
    frequencies_.assign(frequencies.begin(), frequencies.end());
    axes_.resize(frequencies.size());
    if (const int32_t* axes = args.optional_array<const int32_t>("axes", axes_.size())) {
      axes_.assign(axes, axes + axes_.size());
    }
    for (int32_t axis : axes_) require(axis >= 0 && axis < kAxes, "axes", "out of range");
  }

  void run(const Context& c) override {
    out_.count(c.batch);
    const size_t half = frequencies_.size();
    for (const Sequence& s : c.batch.sequences) {
      for (int32_t position : s.positions) require(position >= 0 && position < kMaxSize, "positions", "out of range");
      c.for_rows(s.count, 16, [&](int token, int) {
        float* out = out_[s.row + token];
        for (size_t i = 0; i < half; ++i) {
          const int position = s.positions.empty() ? s.start + token : s.positions[kAxes * token + axes_[i]];
          const auto [cosine, sine] = scalar::cos_sin(static_cast<float>(position + ahead_) * frequencies_[i]);
          out[i] = static_cast<float>(cosine) * magnitude_;
          out[half + i] = static_cast<float>(sine) * magnitude_;
        }
      });
    }
  }

 private:
  Rows out_;
  float magnitude_;
  bool ahead_;  // whether each token takes the next position's angles
  std::vector<float> frequencies_;
  std::vector<int32_t> axes_;
};

}  // namespace

std::unique_ptr<Op> make_angles(const Args& args) { return std::make_unique<Angles>(args); }
std::unique_ptr<Op> make_powers(const Args& args) { return std::make_unique<Powers>(args); }

}  // namespace tokenloom
