// A port is a place between layers where rows enter or leave a step. Port 0 follows the embedding.
//
// A sequence's "insets" each have a "port", a "start" position and "rows". At port 0 those replace the tokens' own, and
// at a later one they are added. Then a sequence whose "tap" is this port gets its wanted rows in "tapped".
#include <cstring>

#include "ops.h"

namespace tokenloom {
namespace {

class Port final : public Op {
 public:
  explicit Port(const Args& args) : rows_(args, "out"), index_(args.integer("index", 0)) {}

  void run(const Context& c) override {
    rows_.count(c.batch);
    for (const Sequence& s : c.batch.sequences) {
      for (const Args& inset : s.insets) {
        if (inset.integer("port", 0) == index_) take_in(c.kernels, s, inset);
      }
      if (s.tap != index_ || !s.wanted) continue;
      const size_t floats = static_cast<size_t>(s.wanted) * rows_.width();
      const float* from = rows_[rows_.wanted_only() ? s.wanted_row : s.row + s.count - s.wanted];
      std::memmove(s.args->array<float>("tapped", floats).data(), from, sizeof(float) * floats);
    }
  }

 private:
  void take_in(const Kernels& k, const Sequence& s, const Args& inset) const {
    const int width = rows_.width(), start = inset.integer("start", 0), count = inset.integer("count", 1);
    const float* const given = inset.array<const float>("rows", static_cast<size_t>(count) * width).data();
    const int held = rows_.wanted_only() ? s.wanted : s.count, first = s.start + s.count - held;
    for (int at = std::max(start, first); at < std::min(start + count, s.start + s.count); ++at) {
      const float* const from = given + static_cast<size_t>(at - start) * width;
      float* const to = rows_[(rows_.wanted_only() ? s.wanted_row : s.row) + at - first];
      k.combine({from, nullptr, index_ ? to : nullptr, to, width, false, Activation::none, 1});
    }
  }

  Rows rows_;
  int index_;
};

}  // namespace

std::unique_ptr<Op> make_port(const Args& args) { return std::make_unique<Port>(args); }

}  // namespace tokenloom
