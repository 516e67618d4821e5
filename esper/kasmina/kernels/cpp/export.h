// EXPORT(kernel) lets Python call a kernel. The arguments come packed as 64-bit words, in a format
// for Python's `struct` that is derived from the kernel's own signature.
#pragma once

#include <new>
#include <type_traits>

#include "simd.h"

union Word {
  void* pointer;
  double real;
  Index integer;

  template <class T>
  T as() const {
    if constexpr (std::is_pointer_v<T>) return static_cast<T>(pointer);
    else if constexpr (std::is_floating_point_v<T>) return static_cast<T>(real);
    else return static_cast<T>(integer);
  }
};

template <class... Argument>
const char* format_of(void (*)(Argument...)) {
  static constexpr char format[] = {(std::is_pointer_v<Argument>          ? 'P'
                                     : std::is_floating_point_v<Argument> ? 'd'
                                                                          : 'q')...,
                                    0};
  return format;
}

template <class... Argument, std::size_t... Place>
void unpack(void (*kernel)(Argument...), const Word* words, std::index_sequence<Place...>) {
  kernel(words[Place].template as<Argument>()...);
}

// Null, or what went wrong.
template <class... Argument>
const char* call(void (*kernel)(Argument...), const Word* words) try {
  unpack(kernel, words, std::index_sequence_for<Argument...>());
  return nullptr;
} catch (const std::bad_alloc&) {
  return "it ran out of memory";
} catch (const char* reason) {
  return reason;
}

#define PUBLIC extern "C" __attribute__((visibility("default")))
#define EXPORT(kernel)                                               \
  PUBLIC const char* format_##kernel() { return format_of(kernel); } \
  PUBLIC const char* call_##kernel(const Word* words) { return call(kernel, words); }
