// The operations that a program can hold. Each one's arguments are read in its constructor.
#pragma once

#include "program.h"

namespace tokenloom {

std::unique_ptr<Op> make_adapters(const Args&);
std::unique_ptr<Op> make_angles(const Args&);
std::unique_ptr<Op> make_attention(const Args&);
std::unique_ptr<Op> make_clamp(const Args&);
std::unique_ptr<Op> make_columns(const Args&);
std::unique_ptr<Op> make_combine(const Args&);
std::unique_ptr<Op> make_delta(const Args&);
std::unique_ptr<Op> make_embed(const Args&);
std::unique_ptr<Op> make_exercise(const Args&);
std::unique_ptr<Op> make_experts(const Args&);
std::unique_ptr<Op> make_linear(const Args&);
std::unique_ptr<Op> make_mamba2(const Args&);
std::unique_ptr<Op> make_merge(const Args&);
std::unique_ptr<Op> make_ngram_gate(const Args&);
std::unique_ptr<Op> make_norm(const Args&);
std::unique_ptr<Op> make_pack_codes(const Args&);
std::unique_ptr<Op> make_pack_floats(const Args&);
std::unique_ptr<Op> make_per_head(const Args&);
std::unique_ptr<Op> make_pool(const Args&);
std::unique_ptr<Op> make_port(const Args&);
std::unique_ptr<Op> make_powers(const Args&);
std::unique_ptr<Op> make_read_memory(const Args&);
std::unique_ptr<Op> make_sample(const Args&);
std::unique_ptr<Op> make_select(const Args&);
std::unique_ptr<Op> make_short_conv(const Args&);

}  // namespace tokenloom
