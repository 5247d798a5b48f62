// What lets a C++ compiler build the generated CUDA source, and a CPU run it.

#include <math.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __shared__ static

static struct { unsigned x; } threadIdx, blockIdx, blockDim;

// A kernel with barriers gets a few threads. Each runs to its next barrier before another moves,
// in an order that alternates, so a missing barrier gives a wrong result.
constexpr int THREADS = 3;
static ucontext_t dispatcher, contexts[THREADS];
static bool has_ended[THREADS];
static void (*entry)();

inline void __syncthreads() { swapcontext(&contexts[threadIdx.x], &dispatcher); }

inline void run_block_with_barriers(void (*kernel)()) {
    static char stacks[THREADS][1 << 18];
    entry = kernel;
    blockDim.x = THREADS;
    for (int thread = 0; thread < THREADS; ++thread) {
        getcontext(&contexts[thread]);
        contexts[thread].uc_stack = {stacks[thread], 0, sizeof stacks[thread]};
        contexts[thread].uc_link = &dispatcher;
        has_ended[thread] = false;
        makecontext(&contexts[thread], [] { entry(); has_ended[threadIdx.x] = true; }, 0);
    }
    for (int round = 0; !(has_ended[0] && has_ended[1] && has_ended[2]); ++round) {
        for (int turn = 0; turn < THREADS; ++turn) {
            threadIdx.x = round % 2 ? turn : THREADS - 1 - turn;
            if (!has_ended[threadIdx.x]) swapcontext(&dispatcher, &contexts[threadIdx.x]);
        }
    }
}

// Backwards, so that a kernel that relies on the order of its threads goes wrong.
inline void run_grid(void (*kernel)(), unsigned blocks, unsigned threads) {
    blockDim.x = threads;
    for (blockIdx.x = blocks; blockIdx.x--;) {
        for (threadIdx.x = threads; threadIdx.x--;) kernel();
    }
}

inline float from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short to_half(double x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }
