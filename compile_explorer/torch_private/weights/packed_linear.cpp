#include <torch/csrc/inductor/cpp_prefix.h>
#include <ATen/cpu/vec/vec.h>
#include <c10/util/Unroll.h>

// x times a weight that is stored as panels of WIDTH columns: a line of biases, then a line for each column of x.
// With few rows, a library first waits for the weight and then computes. This fetches the next block meanwhile.
namespace packed_linear {

using Vector = at::vec::Vectorized<float>;
constexpr int WIDTH = 48, LANES = Vector::size(), VECTORS = 3, CACHE_LINE = 16;
#if defined(CPU_CAPABILITY_AVX512) || defined(__aarch64__)
constexpr int TILE_ROWS = 8;  // A tile's sums fill 24 of the 32 registers,
#else
constexpr int TILE_ROWS = 4;  // or 12 of the 16.
#endif
constexpr int STRIPS = WIDTH / (VECTORS * LANES);
static_assert(STRIPS * VECTORS * LANES == WIDTH);
constexpr int64_t BLOCK_ROWS = 96, BLOCK_LINES = 128;
// Very few rows only wait for memory, which is quicker where it is read in several places at once.
constexpr int64_t FEW_ROWS = 8, STREAMS = 8, STREAM_LINES = 4;

inline void fetch(const float* address) {
#if defined(__GNUC__)
    __builtin_prefetch(address, 0, 2);
#endif
}

// For each line that it uses, it fetches `pace` floats from `ahead` on.
template <int ROWS>
void add_tile(int64_t rows, const float* x, int64_t depth, const float* weight, int64_t lines, float* totals,
              const float* ahead, int64_t pace) {
    if constexpr (ROWS > 1) {
        if (rows < ROWS) return add_tile<ROWS - 1>(rows, x, depth, weight, lines, totals, ahead, pace);
    }
    constexpr c10::ForcedUnroll<ROWS * VECTORS> each;
    Vector sums[ROWS * VECTORS];
    each([&](auto at) { sums[at] = Vector(0); });
    for (const float* end = x + lines; x < end; ++x, weight += WIDTH, ahead += pace) {
        fetch(ahead);
        if (pace > CACHE_LINE) fetch(ahead + CACHE_LINE), fetch(ahead + pace - 1);
        each([&](auto at) {
            Vector factor(x[at / VECTORS * depth]);
            sums[at] = at::vec::fmadd(factor, Vector::loadu(weight + at % VECTORS * LANES), sums[at]);
        });
    }
    each([&](auto at) {
        float* total = totals + at / VECTORS * WIDTH + at % VECTORS * LANES;
        (Vector::loadu(total) + sums[at]).store(total);
    });
}

inline void multiply(const float* x, int64_t rows, int64_t depth, const float* panel, float* totals) {
    for (int64_t row = 0; row < rows; ++row) std::copy_n(panel, WIDTH, totals + row * WIDTH);
    const int64_t tiles = (rows + TILE_ROWS - 1) / TILE_ROWS, pace = (WIDTH - 1) / (tiles * STRIPS) + 1;
    const int64_t height = (rows + tiles - 1) / tiles, most = rows > FEW_ROWS ? BLOCK_LINES : STREAM_LINES;
    const int64_t stream = rows > FEW_ROWS ? depth : ((depth - 1) / (STREAMS * most) + 1) * most;
    for (int64_t start = 0; start < stream; start += most) {
        for (int64_t line = start; line < depth; line += stream) {
            const int64_t lines = std::min(most, depth - line);
            const float *block = panel + (1 + line) * WIDTH, *ahead = block + most * WIDTH;
            for (int64_t row = 0; row < rows; row += height) {
                for (int column = 0; column < WIDTH; column += VECTORS * LANES, ahead += lines * pace) {
                    add_tile<TILE_ROWS>(std::min(height, rows - row), x + row * depth + line, depth, block + column,
                                        lines, totals + row * WIDTH + column, ahead, pace);
                }
            }
        }
    }
}

}  // namespace packed_linear

extern "C" void KERNEL(const float* x, const float* panels, float* out, int64_t rows, int64_t depth,
                       int64_t columns, int64_t threads) {
    using namespace packed_linear;
    const int64_t count = (columns + WIDTH - 1) / WIDTH, blocks = (rows + BLOCK_ROWS - 1) / BLOCK_ROWS;
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t job = 0; job < blocks * count; ++job) {
        const int64_t block = job / count, panel = job % count, width = std::min<int64_t>(WIDTH, columns - panel * WIDTH);
        const int64_t first = rows * block / blocks, height = rows * (block + 1) / blocks - first;
        alignas(64) float totals[BLOCK_ROWS * WIDTH];
        multiply(x + first * depth, height, depth, panels + panel * (1 + depth) * WIDTH, totals);
        for (int64_t row = 0; row < height; ++row) {
            std::copy_n(totals + row * WIDTH, width, out + (first + row) * columns + panel * WIDTH);
        }
    }
}
