// EXPORT(kernel) lets Python call a kernel. The arguments come packed as 64-bit words, in a format
// for Python's `struct` that is derived from the kernel's own signature. An argument of a class
// type stands for the arguments of its static function `from`.
#pragma once

#include <new>
#include <string>
#include <tuple>
#include <type_traits>

#include "simd.h"

union Word {
  void* pointer;
  double real;
  Index integer;
};

template <class Result, class... Argument>
std::string format_of(Result (*)(Argument...));

template <class T>
std::string format_of() {
  if constexpr (std::is_class_v<T>) return format_of(T::from);
  else return std::is_pointer_v<T> ? "P" : std::is_floating_point_v<T> ? "d" : "q";
}

template <class Result, class... Argument>
std::string format_of(Result (*)(Argument...)) {
  return (format_of<Argument>() + ...);
}

template <class Result, class... Argument>
Result unpack(Result (*function)(Argument...), const Word*& words);

template <class T>
T unpack(const Word*& words) {
  if constexpr (std::is_class_v<T>) return unpack(T::from, words);
  else if constexpr (std::is_pointer_v<T>) return reinterpret_cast<T>(words++->pointer);
  else if constexpr (std::is_floating_point_v<T>) return static_cast<T>(words++->real);
  else return static_cast<T>(words++->integer);
}

template <class Result, class... Argument>
Result unpack(Result (*function)(Argument...), const Word*& words) {
  return std::apply(function, std::tuple<Argument...>{unpack<Argument>(words)...});  // in order
}

// Runs a kernel, and returns null or what went wrong.
template <class Kernel>
const char* call(Kernel kernel, const Word* words) try {
  unpack(kernel, words);
  return nullptr;
} catch (const std::bad_alloc&) {
  return "it ran out of memory";
} catch (const char* reason) {
  return reason;
}

#define PUBLIC extern "C" __attribute__((visibility("default")))
#define EXPORT(kernel)                                   \
  PUBLIC const char* format_##kernel() {                 \
    static const std::string format = format_of(kernel); \
    return format.c_str();                               \
  }                                                      \
  PUBLIC const char* call_##kernel(const Word* words) { return call(kernel, words); }
