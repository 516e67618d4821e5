// Divides a kernel's work among PyTorch's own threads.
#pragma once

#include <atomic>

#include "simd.h"

// The work is cut into one fixed share for each thread, and whatever is summed is summed by share.
// So a result depends on the number of threads, but not on which of them ran what.
struct Team {
  using Start = void (*)(void (*)(void*), void*, unsigned, unsigned);  // OpenMP's GOMP_parallel
  Start start;
  Index threads;

  static Team from(Start start, Index threads) { return {start, start ? threads : 1}; }

  // Returns how many shares to make of `items` pieces of work, which touch `vectors` in all.
  Index shares(Index items, Index vectors) const {
    constexpr Index SMALLEST_SHARE = 2048;  // less takes no longer than waking a thread
    return std::max<Index>(std::min({threads, items, vectors / SMALLEST_SHARE}), 1);
  }

  // Calls work(share, item) for each item. It must not throw, so it allocates nothing.
  template <class Work>
  void run(Index shares, Index items, const Work& work) const {
    std::atomic<Index> next{0};
    auto take_shares = [&]() __attribute__((flatten)) {
      for (Index share; (share = next++) < shares;) {
        const Index first = share * items / shares, end = (share + 1) * items / shares;
        for (Index item = first; item < end; ++item) work(share, item);
      }
    };
    using Job = decltype(take_shares);
    void (*const job)(void*) = [](void* function) { (*static_cast<Job*>(function))(); };
    // All the threads are started, since OpenMP would end those that a smaller team leaves out.
    shares > 1 ? start(job, &take_shares, threads, 0) : job(&take_shares);
  }
};
