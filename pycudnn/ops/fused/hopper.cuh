// Hopper's matrix units and copy engine, for a block of GROUPS warpgroups that multiply and one warp that loads.
// Each group multiplies 64 rows by COLUMNS columns. T is f16 or bf16, and TYPE its name in PTX.
// hopper.py spells out REGISTERS and ACCUMULATORS, the operands of a product of that width.
#include "common.cuh"

constexpr int THREADS = GROUPS * 128 + 32;
// Tiles lie in shared memory as lines of 64 elements, swizzled in sets of eight.
constexpr u32 LINE = 128, SET = 8 * LINE, SQUARE = 64 * LINE;

struct alignas(64) TensorMap {
    u64 opaque[16];
};
#define MAP const __grid_constant__ TensorMap

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

INLINE u32 first_tile() {
    extern __shared__ u8 tiles[];
    return (shared_address(tiles) + SET - 1) / SET * SET;
}

struct Barrier {
    u64 state;

    INLINE void start(u32 arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
    }
    INLINE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
    INLINE void expect(u32 bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
    }
    INLINE void wait(u32 phase) {
        asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN; }"
                     ::"r"(shared_address(this)), "r"(phase) : "memory");
    }
    // Has the copy engine bring a box of the tensor to shared memory. What lies outside the tensor reads as zero.
    INLINE void fetch(u32 to, const TensorMap& map, int column, int row) {
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
                     ::"r"(to), "l"(&map), "r"(shared_address(this)), "r"(column), "r"(row) : "memory");
    }
    // The same for a run of pixels, from the given one on, at the strides that the map has.
    INLINE void fetch_pixels(u32 to, const TensorMap& map, int channel, int x, int y, int image) {
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %7};"
                     ::"r"(to), "l"(&map), "r"(shared_address(this)), "r"(channel), "r"(x), "r"(y), "r"(image), "h"(u16(0)) : "memory");
    }
    INLINE void fetch_5d(u32 to, const TensorMap& map, int first, int last) {
        asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %5, %5, %5, %4}], [%2];"
                     ::"r"(to), "l"(&map), "r"(shared_address(this)), "r"(first), "r"(last), "r"(0) : "memory");
    }
};

// STAGES slots that the loader fills and the groups empty, in turn. Each side counts its own turns.
struct Ring {
    Barrier filled[STAGES], emptied[STAGES];

    INLINE void start() {
        for (int slot = 0; slot < STAGES; ++slot) filled[slot].start(1), emptied[slot].start(GROUPS * 4);
    }
    INLINE Barrier& fill(u32 turn, u32 bytes) {
        emptied[turn % STAGES].wait(turn / STAGES % 2 ^ 1);
        filled[turn % STAGES].expect(bytes);
        return filled[turn % STAGES];
    }
    INLINE void take(u32 turn) { filled[turn % STAGES].wait(turn / STAGES % 2); }
    INLINE void give_back(u32 turn) {
        if (threadIdx.x % 32 == 0) emptied[turn % STAGES].arrive();
    }
};

// Makes what the block has written to shared memory visible to the copy engine and the matrix units.
INLINE void publish() {
    asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async;" ::: "memory");
    __syncthreads();
}

// How the matrix units name a swizzled tile. A transposed one that is wider than a line goes on a SQUARE later.
INLINE u64 tile(u32 address) { return (address & 0x3ffff) >> 4 | u64(SQUARE >> 4) << 16 | u64(SET >> 4) << 32 | 1ull << 62; }

// d += a b, over a depth of 16. With TRANSPOSED the depth runs across the lines of both, and otherwise along them.
// Thread t of the group holds, in d[4 j + 2 h + e], row t / 32 * 16 + t % 32 / 4 + 8 h and column 8 j + t % 4 * 2 + e.
#define TEXT_OF(x) #x
#define TEXT(x) TEXT_OF(x)
#define PRODUCT(columns, operands) \
    "wgmma.mma_async.sync.aligned.m64n" TEXT(columns) "k16.f32." TYPE "." TYPE " " operands ", 1, 1, 1, " TEXT(TRANSPOSED) ", " TEXT(TRANSPOSED) ";"

INLINE void multiply(float (&d)[COLUMNS / 2], u32 a, u32 b) {
    asm volatile(PRODUCT(COLUMNS, REGISTERS) : ACCUMULATORS : "l"(tile(a)), "l"(tile(b)));
}
INLINE void multiply(float (&d)[4], u32 a, u32 b) {
    asm volatile(PRODUCT(8, "{%0, %1, %2, %3}, %4, %5") : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(tile(a)), "l"(tile(b)));
}

// Keeps the compiler from moving other uses of the accumulators past this point.
template <int N>
INLINE void pin(float (&d)[N]) { UNROLLED (int i = 0; i < N; ++i) asm volatile("" : "+f"(d[i])::"memory"); }

INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int STILL_RUNNING>
INLINE void await_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory"); }
