// Prints the order in which one worker of two groups takes tasks, while the others are held in their first.
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "pool.h"

int main(int, char** arguments) {
  constexpr int kThreads = 5, kTasks = 2 * kThreads;
  const int watched = std::atoi(arguments[1]);
  tokenloom::Pool pool(kThreads, {{2, {}}, {3, {}}});
  const auto reserved = pool.reserve();
  std::atomic<int> begun{0};
  pool.run(kTasks, [&](int task, int worker) {
    if (worker == watched) std::printf("%d ", task);
    ++begun;
    while (begun < (worker == watched ? kThreads : kTasks)) std::this_thread::yield();
  });
}
