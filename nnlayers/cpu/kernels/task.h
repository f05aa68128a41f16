// What every kernel starts from. It includes no system header, since those are slow to compile.
#pragma once

#if REAL_BYTES == 4
typedef float real;
#else
typedef double real;
#endif
#define bool _Bool
#define NAN __builtin_nanf("")
#define INFINITY __builtin_inff()

#define JOIN_(a, b) a##_##b
#define JOIN(a, b) JOIN_(a, b)
// One of a phase's `tasks`. `thread` picks a thread's own part of the scratch.
#define TASK_PARAMETERS void *const *arrays, long task, long tasks, long thread, long long *fault
#ifndef LAUNCH_SIZES
#define TASK(name) void JOIN(name, UNIT)(TASK_PARAMETERS)
#else
// Some macros stand for these, which come as a first array. Any function of the kernel may use them.
static _Thread_local long launch_sizes[LAUNCH_SIZES];
#define TASK(name)                                                     \
  static inline void JOIN(name, task)(TASK_PARAMETERS);                \
  void JOIN(name, UNIT)(TASK_PARAMETERS) {                             \
    __builtin_memcpy(launch_sizes, arrays[0], sizeof launch_sizes);    \
    JOIN(name, task)(arrays + 1, task, tasks, thread, fault);          \
  }                                                                    \
  static inline void JOIN(name, task)(TASK_PARAMETERS)
#endif
// This task's share of the items 0 to `count` - 1.
#define FOR_SHARE(item, count) \
  for (long item = (count) * task / tasks, end_ = (count) * (task + 1) / tasks; item < end_; item++)

#ifdef __OPTIMIZE__
#define INLINE static inline __attribute__((always_inline))
#else
#define INLINE static inline
#endif
// No iteration of the loop that follows reads what another one writes.
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif
#define UNROLLED _Pragma("GCC unroll 32")
// Unrolling a short loop first would keep it from being vectorised.
#define ROLLED _Pragma("GCC unroll 1")

INLINE long min(long a, long b) { return a < b ? a : b; }
INLINE long max(long a, long b) { return a > b ? a : b; }
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))
#define copy_bytes __builtin_memcpy
#define clear(pointer, count) __builtin_memset(pointer, 0, (count) * sizeof *(pointer))
