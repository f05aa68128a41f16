// The thread pool. Each call's tasks are dealt out in one range per thread, so that a thread meets
// the same data from call to call; whoever runs out takes tasks from the far end of another range.
// The caller works too, and waits for tasks, never for threads: a sleeping one delays nothing.
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

#define MAX_THREADS 256
#define SPIN_NANOSECONDS 500000L     // An idle thread sleeps after this long.
#define TURN_NANOSECONDS 50000000L   // Python gets to see signals this often.
#define SPINS_PER_YIELD 256

typedef void task_function(void *const *arrays, long task, long tasks, long thread, int64_t *fault);

struct call {
  task_function *function;
  int64_t first_array, tasks, first, end, may_stop_after;
};

struct line {
  _Alignas(128) _Atomic uint64_t value;
};

static struct {
  struct line ranges[MAX_THREADS];  // The next task in the low half, and the end in the high.
  struct line unfinished, generation, sleepers, threads, taken;
  // Read only after claiming a task, which keeps the caller from moving on.
  const struct call *call;
  void *const *arrays;
  int64_t *fault;
} pool;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;

static long now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000L + time.tv_nsec;
}

static void relax(long spins) {
  if (spins % SPINS_PER_YIELD == 0) sched_yield();
#if defined __x86_64__
  __builtin_ia32_pause();
#elif defined __aarch64__
  __asm__ volatile("yield");
#endif
}

static long claim(struct line *range, int own) {
  uint64_t seen = range->value;
  while ((uint32_t)seen < seen >> 32) {
    const uint64_t rest = own ? seen + 1 : seen - (1ULL << 32);
    if (atomic_compare_exchange_weak(&range->value, &seen, rest))
      return own ? (uint32_t)seen : rest >> 32;
  }
  return -1;
}

static void work(long thread) {
  const long threads = pool.threads.value;
  uint64_t finished = 0;
  for (long i = 0; i < threads; i++)
    for (long task; (task = claim(&pool.ranges[(thread + i) % threads], i == 0)) >= 0; finished++)
      pool.call->function(pool.arrays, task, pool.call->tasks, thread, pool.fault);
  if (finished) pool.unfinished.value -= finished;
}

static void *serve(void *thread) {
  for (;;) {
    const uint64_t seen = pool.generation.value;
    work((long)thread);
    const long idle_since = now();
    for (long spins = 1; pool.generation.value == seen; spins++) {
      relax(spins);
      if (spins % SPINS_PER_YIELD || now() - idle_since < SPIN_NANOSECONDS) continue;
      pthread_mutex_lock(&mutex);
      pool.sleepers.value++;
      while (pool.generation.value == seen) pthread_cond_wait(&wake, &mutex);
      pool.sleepers.value--;
      pthread_mutex_unlock(&mutex);
    }
  }
}

// A forked child has none of the threads, and starts its own when it needs them.
static void forget_threads(void) {
  pool = (__typeof__(pool)){0};
  pthread_mutex_init(&mutex, NULL);
  pthread_cond_init(&wake, NULL);
}

__attribute__((constructor)) static void watch_forks(void) {
  pthread_atfork(NULL, NULL, forget_threads);
}

static void start_threads(long wanted) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);  // Signals are for Python's threads.
  pthread_t handle;
  long count = 1;
  for (; count < wanted && !pthread_create(&handle, NULL, serve, (void *)count); count++)
    pthread_detach(handle);
  pool.threads.value = count;
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void share(const struct call *call, void *const *arrays, int64_t *fault) {
  const uint64_t threads = pool.threads.value, count = call->end - call->first;
  pool.call = call, pool.arrays = arrays, pool.fault = fault;
  pool.unfinished.value = count;
  for (uint64_t i = 0; i < threads; i++) {
    const uint64_t first = call->first + (count * i + threads - 1) / threads;
    const uint64_t end = call->first + (count * (i + 1) + threads - 1) / threads;
    atomic_store_explicit(&pool.ranges[i].value, end << 32 | first, memory_order_release);
  }
  pool.generation.value++;
  if (pool.sleepers.value) {
    pthread_mutex_lock(&mutex);
    pthread_cond_broadcast(&wake);
    pthread_mutex_unlock(&mutex);
  }
  work(0);
  for (long spins = 1; pool.unfinished.value; spins++) relax(spins);
}

// Runs calls from `next` on, and returns the first that has not run.
long run_calls(const struct call *calls, void *const *pointers, int64_t *fault, long threads,
               long count, long next) {
  // While another Python thread has the pool, this one works alone.
  const int has_pool = threads > 1 && !atomic_exchange(&pool.taken.value, 1);
  const long started = now();
  while (next < count) {
    const struct call *call = &calls[next++];
    void *const *arrays = pointers + call->first_array;
    if (has_pool && call->end - call->first > 1) {
      if (!pool.threads.value) start_threads(threads);
      share(call, arrays, fault);
    } else {
      for (long task = call->first; task < call->end; task++)
        call->function(arrays, task, call->tasks, 0, fault);
    }
    if (call->may_stop_after && (fault[0] || now() - started > TURN_NANOSECONDS)) break;
  }
  if (has_pool) pool.taken.value = 0;
  return next;
}
