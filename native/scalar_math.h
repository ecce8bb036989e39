// Double-precision functions made of +, -, * and / alone. libm's last bits vary with the CPU; these do not.
#pragma once

#include <bit>
#include <cstdint>
#include <utility>

namespace tokenloom::scalar {

constexpr double kLn2High = 0x1.62e42fee00000p-1, kLn2Low = 0x1.a39ef35793c76p-33;

// For |x| below 2^51.
inline double nearest(double x) { return (x + 0x1.8p52) - 0x1.8p52; }

// For |x| up to 700.
inline double exp(double x) {
  const double n = nearest(x * 0x1.71547652b82fep0);
  const double r = (x - n * kLn2High) - n * kLn2Low;
  double sum = 1;
  for (int k = 14; k > 0; --k) sum = 1 + sum * r * (1.0 / k);
  return sum * std::bit_cast<double>(static_cast<uint64_t>(static_cast<int64_t>(n) + 1023) << 52);
}

// For positive, normal x. It sums the series of 2 atanh((m - 1) / (m + 1)) for a mantissa m near 1.
inline double log(double x) {
  const auto bits = std::bit_cast<int64_t>(x);
  const int64_t exponent = (bits - std::bit_cast<int64_t>(0x1.6a09e667f3bcdp-1)) >> 52;
  const double m = std::bit_cast<double>(bits - exponent * (int64_t{1} << 52));
  const double s = (m - 1) / (m + 1);
  double sum = 0;
  for (int k = 23; k > 0; k -= 2) sum = sum * s * s + 1.0 / k;
  return exponent * kLn2High + (2 * s * sum + exponent * kLn2Low);
}

// Cosine and sine for |x| below 2^27, to well past float32's precision.
inline std::pair<double, double> cos_sin(double x) {
  const double n = nearest(x * 0x1.45f306dc9c883p-1);
  const double r = (x - n * 0x1.921fb5p0) - n * 0x1.110b4611a6263p-26;
  double cosine = 1, sine = 1;
  for (int k = 14; k > 0; k -= 2) {
    cosine = 1 - cosine * (r * r * (1.0 / (k * (k - 1))));
    sine = 1 - sine * (r * r * (1.0 / (k * (k + 1))));
  }
  sine *= r;
  switch (static_cast<int64_t>(n) & 3) {
    case 0:
      return {cosine, sine};
    case 1:
      return {-sine, cosine};
    case 2:
      return {-cosine, -sine};
    default:
      return {sine, -cosine};
  }
}

}  // namespace tokenloom::scalar
