// What the per-instruction-set kernels offer. They trust their arguments: ops/ checks them.
//
// This header is plain data. A function defined here would be compiled once per instruction set, and the linker could
// hand the AVX-512 copy to a CPU that cannot run it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tokenloom {

constexpr int kLanes = 16;      // virtual vector width; also the rows of a tile and the columns of a step
constexpr int kStripTiles = 4;  // tiles that one call of `multiply` covers at most
constexpr int kStripRows = kStripTiles * kLanes;
constexpr int kMaxBlock = 128;   // columns of the longest integer sum
constexpr int kPageTokens = 16;  // positions in a cache page
constexpr int kSpan = 256;       // keys in one softmax span. Changing it changes the bits.
constexpr int kMaxHeadDim = 4096;
constexpr int kDeltaColumns = 32;  // of a recurrent state, stored together
constexpr int kMaxTaps = 16;
constexpr int kOutlierChunk = 4 * kLanes;  // columns that are searched for outliers together
constexpr size_t kPanelBytes = 96 * 1024;  // scratch that `multiply` needs
constexpr size_t kStreamAhead = 1024;      // bytes that a kernel which waits on memory prefetches ahead of each stream

// The values that weights rounded to 4 bits take. They crowd near zero, as weights do, and they fit in 6 bits.
constexpr int8_t kRoundingTable[16] = {-32, -26, -21, -16, -12, -9, -6, -3, 0, 3, 6, 9, 12, 16, 21, 26};

enum class Number { f32, f16, bf16, e4m3 };  // the last is never that of float weights
enum class Offset { centre, zero_point, minimum };
enum class Activation { none, silu, gelu_tanh, gelu, relu, gelu_quick, sigmoid, tanh, relu2 };
enum class Coding { plain, octets, quads, trits };  // what a stored code stands for: one weight, 8, 4 or 5
enum class Operand { f32, bf16, int8 };
enum class Unpacking { quick, small_codebook, slow };  // of codes. The second is slow too, without AVX-512 VBMI

// The formats that have sub-scales. A float16 scale covers kGroupColumns, and an activation scale kGroupBlock.
constexpr int kGroupColumns = 256, kGroupBlock = 32;
struct Grouping {
  int bits, value_bits, sub_block, small_bits;
  Offset offset;
  Coding coding = Coding::plain;
  int index_bits = 0, planes = 0;  // of the other codings: those of an index into the codebook, and of a group
};
constexpr Grouping kGroupings[] = {
    {2, 2, 16, 4, Offset::minimum},  // Q2_K
    {3, 3, 16, 6, Offset::centre},   // Q3_K
    {4, 4, 32, 6, Offset::minimum},  // Q4_K
    {5, 5, 32, 6, Offset::minimum},  // Q5_K
    {6, 6, 16, 8, Offset::centre},   // Q6_K
    {4, 8, 32, 6, Offset::centre},   // IQ4_XS

    {1, 5, 32, 4, Offset::centre, Coding::octets, 12, 12},  // IQ1_S
    {1, 5, 16, 4, Offset::centre, Coding::octets, 12, 12},  // IQ1_M
    {2, 7, 32, 4, Offset::centre, Coding::octets, 8, 16},   // IQ2_XXS
    {2, 7, 16, 4, Offset::centre, Coding::octets, 9, 17},   // IQ2_XS
    {2, 7, 16, 4, Offset::centre, Coding::octets, 10, 18},  // IQ2_S
    {3, 6, 32, 4, Offset::centre, Coding::quads, 8, 24},    // IQ3_XXS
    {3, 5, 32, 4, Offset::centre, Coding::quads, 9, 26},    // IQ3_S
    {1, 5, 32, 4, Offset::centre, Coding::trits, 0, 13},    // TQ1_0
};
constexpr int kLargest7BitValue = 43;  // in magnitude

// A packed matrix. docs/weights.md gives the layout.
struct Matrix {
  uint8_t* data;
  int rows, columns;
  int bits;       // of a code; 0 for float weights
  Number number;  // of the float weights, or of the scales
  int group;      // columns that share a scale
  int block;      // columns that share a sub-scale, or else an activation scale
  Offset offset;
  int small_bits;  // of a zero point or a sub-scale: 4, 6 or 8
  bool has_sub_scales;
  bool has_table;
  uint8_t table[16];    // values plus `centre`
  const float* levels;  // or null. What the table's values were rounded from, for the float kernels
  bool e4m3;            // the codes are 8-bit floats
  bool small_pairs;     // the values in columns 2i and 2i + 1 add up to no more than 128 in magnitude
  Coding coding;
  const uint32_t* codebook;
  float factor;  // multiplies every weight. Only `read_row` applies it: the other kernels leave it to their caller

  // Derived:
  int tiles, steps;
  int value_bits;  // of a code, or of its entry in the table
  int centre;      // subtracted from every value inside the integer sum
  int blocks_per_group;
  int grouping;  // its place in kGroupings, if it has sub-scales
  int step_bytes, header_bytes;
  int offsets_at, sub_scales_at;  // within a group's header
  size_t tile_bytes;
};

void derive_fields(
    Matrix& m);  // in matrix.cpp. With a table, `value_bits` must be set already, and with sub-scales `grouping`

// Activations, laid out for a Multiplier. Tokens go in bands, as many as a register tile holds (the last band may be
// narrower), and a band is one stream of cells with its tokens side by side.
struct Operands {
  uint8_t* data;
  Operand kind;
  int columns, block, centre;
  int code_bits;  // of the values that they meet
  int sub_block;  // or 0 if those have no sub-scales
  Unpacking unpacking;
  bool small_pairs;  // as in Matrix
  int tokens;
  size_t token_bytes;
};

// An activation that is multiplied in float32, apart from the rounded ones. `group` is its column's, in the matrix.
struct Outlier {
  int32_t column, group;
  float value;
};

// Those of some tokens. Token t's outlier i is ranks[i * stride + t], as most tokens have only a few.
struct Outliers {
  int32_t* counts;
  Outlier* ranks;
  size_t stride;
};

// element[word] |= (the 32 bits from `bit` of a block & mask) ^ flip. The bit may be as low as -31.
struct Move {
  int32_t word, bit;
  uint32_t mask, flip;
};

// A two-dimensional array of raw elements, with strides in bytes. Or, with moves, elements gathered from blocks.
struct Source {
  const uint8_t* data;
  int rows, columns, element_bytes;
  size_t row_stride, column_stride;
  const Move* moves;
  int move_count, per_block;
};

// Float weights as a checkpoint holds them, one row per output.
struct FloatSource {
  Source values;
  Number number;
  const int32_t* order;  // packed column i takes column order[i], or is zero if that is negative; may be null
};

// Quantised weights as a checkpoint holds them, one row per output.
struct CodeSources {
  Source words;  // 32-bit words: one unbroken bit stream per row
  int code_bits;
  const int32_t* order;  // packed column i takes code order[i], or is padding if that is negative; may be null
  Source scales, offsets, sub_scales, sub_minimums;
  Source blocks;  // the bytes that the others are gathered from, if they are
  int block_bytes;
  bool parity;  // each octet's last sign is missing, and makes the count of negative ones even
};

// out = activation(sums + bias) * (gate_sums + gate_bias) + residual, without the parts that are null.
struct Epilogue {
  const float *sums, *bias, *gate_sums, *gate_bias, *residual;
  float* out;
  size_t out_stride;
  int rows, tokens;
  Activation activation;
  float limit;  // if not 0, the first factor's input is at most this, and the second is clamped within it and gains 1
};

// out = (activation(x) * times + plus) * scale, without the parts that are null. `out` may be any of the others.
struct Combination {
  const float *x, *times, *plus;
  float* out;
  int count;
  bool one_x;  // which stands for them all
  Activation activation;
  float scale;
};

// One token through one value head's state, which is [blocks][key_dim][kDeltaColumns]. `from` and `to` may be the same.
struct DeltaStep {
  const float *from, *query, *key, *value;
  float *to, *out;
  int key_dim, value_dim;
  float decay, strength;
};

// Some tokens through one head's state of Mamba-2, laid out as in DeltaStep. `from` and `to` may be the same.
struct Scan {
  const float *from, *x, *b, *c, *step;  // all but `from` are the first token's
  float *to, *out;
  size_t stride, step_stride, out_stride;  // between tokens: of x, b and c; of step; and of out
  int tokens, state_size, dim;
  float rate, step_bias, least_step, most_step, skip;
};

// One key head of one sequence. kernels/attention.h and attention_int.h give the layouts of a page.
struct Head {
  uint8_t* cache;  // this head's part of page 0
  size_t page_bytes;
  const int32_t* pages;
  int element_bytes;  // 4 for float32, or 2 or 1 for integers
  int dim, padded_dim;
  int group;  // query heads that share it. Query row i is head i % group at position start + i / group.
  int start;
  const float* queries;  // [rows][padded_dim], scaled and prepared
  const float* slopes;   // [group] ALiBi slopes, or null
  int window;            // keys that a query sees, its own included
  float soft_cap;        // or 0

  // A query also sees up to `ahead` later keys, as far as they come before the position `horizon`.
  int ahead, horizon;
  const float* biases;  // or null. [key - query] is added to a score. It has kLanes to spare at each end

  // In latent attention, which has no window, a key has two parts that are rounded apart, and each is a Head whose
  // pages hold no values. The first part serves as the value, and has the other and room for a span of its keys.
  bool keys_only = false;
  const Head* rotary = nullptr;
  uint8_t* scratch = nullptr;
};

// Multiplies matrices by one kind of Operands.
struct Multiplier {
  int (*band)(const Operands& operands);  // tokens. Operands have room for whole bands
  size_t (*token_bytes)(const Operands& operands);
  void (*prepare)(const float* row, const Operands& to, int token);
  // sums[tokens][kStripRows] for the given tiles. `token` is the start of a band.
  void (*multiply)(const Matrix& matrix, int tile, int tiles, const Operands& operands, int token, int tokens,
                   float* sums, uint8_t* panel);
  int64_t (*exercise)(int rounds);  // does nothing but multiply-adds, and returns how many
  bool (*pays)();                   // whether it beats the next simpler one on this CPU
};

// Attention over one kind of cache.
struct Attender {
  void (*prepare)(const Head& head, float* query);  // in place
  void (*remember)(const Head& head, int position, const float* key, const float* value);
  // A partial result is padded_dim weighted values, then their peak score and total weight, padded to kLanes more.
  // Every row must see some key of the span.
  void (*attend)(const Head& head, int span, int row, int rows, float* partials);
};

struct FloatKernels {
  Multiplier floats;
  Attender float_attention;

  // Each packs one tile. `lanes` is scratch for kLanes words per column of every source, with columns rounded up,
  // and for the rows of any blocks with three words more. Floats need a step more.
  void (*pack_floats)(const FloatSource& from, const Matrix& to, int tile, uint32_t* lanes);
  void (*pack_rounded)(const FloatSource& from, const Matrix& to, int tile, uint32_t* lanes);
  void (*pack_codes)(const CodeSources& from, const Matrix& to, int tile, uint32_t* lanes);
  void (*read_row)(const Matrix& matrix, int row, float* out, bool add);

  float (*sum_magnitudes)(const float* row, int count);
  // Moves the values beyond ±limit to `found`, and returns how many. `rest`, which may be the row, gets the others in
  // whole chunks, and `energy` the sum of their squares. All must be finite.
  int (*set_aside)(const float* row, int count, float limit, float* rest, Outlier* found, float* energy);
  // Adds their products to the sums of `multiply`. The matrix is quantised or bfloat16.
  void (*add_outliers)(const Matrix& matrix, int tile, int tiles, const Outliers& outliers, int tokens, float* sums,
                       uint8_t* panel);

  void (*finish)(const Epilogue& epilogue);
  void (*normalise)(const float* in, float* out, int width, const float* weight, const float* bias, float epsilon,
                    bool centred);

  void (*combine)(const Combination& combination);
  // out = activation(bias + the sum over taps of inputs[tap] * filters[tap]). `bias` may be null.
  void (*convolve)(const float* const* inputs, const float* filters, const float* bias, int taps, int channels,
                   Activation activation, float* out);
  void (*delta)(const DeltaStep& step);
  void (*scan)(const Scan& scan);

  // `angles` is dim / 2 cosines and then as many sines, or null to only scale.
  void (*rotate)(const float* in, float* out, int dim, const float* angles, float scale);
  void (*merge)(float* into, const float* from, int padded_dim);
  void (*conclude)(const float* partial, float* out, int dim, int padded_dim, const float* sink);

  float (*peak)(const float* x, int count);  // NaN if any element is
  // weights = exp((x - peak) / temperature); returns their sum
  double (*weigh)(const float* x, int count, float peak, float temperature, float* weights);
  // Writes the indices in [begin, end) whose element exceeds `floor`, and returns how many.
  int (*collect)(const float* x, int begin, int end, float floor, int32_t* indices);

  uint32_t (*read_memory)(const uint8_t* data, size_t bytes, int streams);
};

struct IntegerKernels {
  Multiplier integers;
  Attender integer_attention;
};

// The two halves are compiled apart, since several instruction sets differ in only one of them.
struct Kernels : FloatKernels, IntegerKernels {};

}  // namespace tokenloom
