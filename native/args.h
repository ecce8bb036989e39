// Named arguments: the one form in which anything reaches native code.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace tokenloom {

// No dimension may pass this, so the product of two of them and a small factor fits in size_t.
constexpr int kMaxSize = 1 << 24;

[[noreturn]] inline void refuse(std::string_view name, std::string_view problem) {
  throw std::invalid_argument(std::string(name) + ": " + std::string(problem));
}

inline void require(bool holds, std::string_view name, const char* problem) {
  if (!holds) refuse(name, problem);
}

// Memory that the caller owns. It outlives the program, or the run, that it was handed to.
struct Region {
  uint8_t* data = nullptr;
  size_t bytes = 0;
  bool writable = false;
};

// Every accessor checks type and range, and throws std::invalid_argument with the argument's name.
class Args {
 public:
  using Value = std::variant<int64_t, double, std::string, Region, std::vector<Args>>;

  void set(std::string name, Value value) { values_.emplace_back(std::move(name), std::move(value)); }
  bool has(std::string_view name) const { return find(name) != nullptr; }

  int64_t integer64(std::string_view name) const { return get<int64_t>(name); }
  bool flag(std::string_view name) const { return has(name) && integer64(name) != 0; }
  const std::vector<Args>& list(std::string_view name) const { return get<std::vector<Args>>(name); }

  int integer(std::string_view name, int low, int high = kMaxSize) const {
    const int64_t value = integer64(name);
    if (value < low || value > high) {
      refuse(name, std::to_string(value) + " is outside " + std::to_string(low) + " to " + std::to_string(high));
    }
    return static_cast<int>(value);
  }

  double real(std::string_view name, double low, double high) const {
    const double value = get<double>(name);
    require(value >= low && value <= high, name, "out of range");
    return value;
  }

  float optional_real(std::string_view name, float absent) const {
    return has(name) ? static_cast<float>(real(name, 0, 1e30)) : absent;
  }

  // The index of a string among `choices`, as the enumeration that lists them in the same order.
  template <class Enum>
  Enum choice(std::string_view name, std::initializer_list<std::string_view> choices) const {
    const std::string& value = get<std::string>(name);
    int index = 0;
    for (std::string_view candidate : choices) {
      if (candidate == value) return static_cast<Enum>(index);
      ++index;
    }
    refuse(name, "unknown value " + value);
  }

  // A record is a list of one.
  const Args& record(std::string_view name) const {
    require(list(name).size() == 1, name, "expected one record");
    return list(name)[0];
  }

  // An array of at least `count` elements. Ask for a const element type to accept read-only memory.
  template <class T>
  std::span<T> array(std::string_view name, size_t count = 0) const {
    const Region& region = get<Region>(name);
    require(std::is_const_v<T> || region.writable, name, "read-only");
    require(region.bytes == 0 || reinterpret_cast<uintptr_t>(region.data) % alignof(T) == 0, name, "misaligned");
    if (region.bytes / sizeof(T) < count) {
      refuse(name, "holds " + std::to_string(region.bytes / sizeof(T)) + " elements, needs " + std::to_string(count));
    }
    return {reinterpret_cast<T*>(region.data), region.bytes / sizeof(T)};
  }

  template <class T>
  T* optional_array(std::string_view name, size_t count) const {
    return has(name) ? array<T>(name, count).data() : nullptr;
  }

 private:
  const Value* find(std::string_view name) const {
    for (const auto& [key, value] : values_) {
      if (key == name) return &value;
    }
    return nullptr;
  }

  template <class T>
  const T& get(std::string_view name) const {
    const Value* value = find(name);
    require(value != nullptr, name, "missing");
    const T* typed = std::get_if<T>(value);
    require(typed != nullptr, name, "wrong type");
    return *typed;
  }

  std::vector<std::pair<std::string, Value>> values_;
};

}  // namespace tokenloom
