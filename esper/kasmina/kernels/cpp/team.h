// Divides a kernel's work among PyTorch's own threads.
#pragma once

#include <atomic>
#include <vector>

#include "simd.h"

inline Index thread_number() {
  static std::atomic<Index> count{0};
  static thread_local const Index number = count++;
  return number;
}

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

  static Index first_item(Index share, Index shares, Index items) { return share * items / shares; }

  // Calls work(share, item) for each item. It must not throw, so it allocates nothing.
  template <class Work>
  void run(Index shares, Index items, const Work& work) const {
    std::vector<std::atomic<bool>> taken(shares);
    auto take_shares = [&]() __attribute__((flatten)) {
      // A thread begins with the same share every time, whose memory is then in its own cache.
      for (Index n = 0, own = thread_number(); n < shares; ++n) {
        const Index share = (own + n) % shares;
        if (taken[share].exchange(true)) continue;
        const Index end = first_item(share + 1, shares, items);
        for (Index item = first_item(share, shares, items); item < end; ++item) work(share, item);
      }
    };
    using Job = decltype(take_shares);
    void (*const job)(void*) = [](void* function) { (*static_cast<Job*>(function))(); };
    // All the threads are started, since OpenMP would end those that a smaller team leaves out.
    shares > 1 ? start(job, &take_shares, threads, 0) : job(&take_shares);
  }
};

// Memory for each share to work in, of which a kernel may hold one at a time. It is kept for the
// next kernel, since memory that another core has just used takes far longer to write.
class Scratch {
 public:
  Scratch(Index shares, Index vectors) : arenas_(kept()) {
    if (Index(arenas_.size()) < shares) arenas_.resize(shares);
    for (Index share = 0; share < shares; ++share) {
      if (Index(arenas_[share].size()) * PARTS < vectors) {
        arenas_[share] = std::vector<Line>(divided_up(vectors, PARTS));
      }
    }
  }

  Vec* operator[](Index share) const { return reinterpret_cast<Vec*>(arenas_[share].data()); }

 private:
  struct alignas(64) Line {
    Vec parts[PARTS];
  };

  static std::vector<std::vector<Line>>& kept() {
    static thread_local std::vector<std::vector<Line>> arenas;  // of the thread that calls kernels
    return arenas;
  }

  std::vector<std::vector<Line>>& arenas_;
};
