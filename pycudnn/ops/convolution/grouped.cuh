// Depthwise and narrow grouped convolutions on tensor cores, over tiles that lie in shared memory with their halo.
// A block keeps to a strip of 8 WARPS channels, and a warp to 8 planes. To the matrix units, a tap of a depthwise
// filter is a diagonal 8x8 matrix. Most of that is zeros, and yet it takes a tenth of the instructions of plain
// arithmetic, which leaves room for a prologue and an epilogue.
//   GROUP            the channels in a group: 1, 2, 4 or a multiple of 8
//   KH, KW, STRIDE   the window
//   SPREAD           for the gradient of a strided convolution: the input has SPREAD - 1 zeros between its pixels
//   IMAGES x HIGH x WIDE   the results in a tile. The IMAGES x WIDE of one row are the 16 rows of a product.
// A thread loads the same 8 channels of every 32nd pixel. The next tile is on its way while this one is worked on.
#include "body.cuh"

GENERATED

constexpr int THREADS = 32 * WARPS, BLOCKS = (GROUP + 7) / 8, TERMS = KW * BLOCKS;
constexpr int TILE_H = (HIGH - 1) * STRIDE + KH, TILE_W = (WIDE - 1) * STRIDE + KW, TILE_PIXELS = IMAGES * TILE_H * TILE_W;
// An odd count of 16 bytes puts eight pixels in a row into different banks.
constexpr u32 PIXEL = (WARPS | 1) * 16;

struct Sizes {
    int images, channels, source_h, source_w, result_h, result_w, pad_h, pad_w, source_pitch, result_pitch, tiles;
    Divisor across, down;
};

struct Origin {
    int image, y, x;

    INLINE Origin(const Sizes& s, int tile) { x = s.across.take(tile) * WIDE, y = s.down.take(tile) * HIGH, image = tile * IMAGES; }
};

INLINE int own_channel() { return (blockIdx.x * WARPS + threadIdx.x % WARPS) * 8; }
INLINE u32 own_offset() { return threadIdx.x / WARPS * PIXEL + threadIdx.x % WARPS * 16; }

// The blocks of the neighbouring strips want the rest of the cache line, so all of it is brought to L2.
INLINE void copy_or_zero(u32 to, const T* from, bool wanted) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(wanted ? 16 : 0) : "memory");
}
INLINE void end_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
INLINE void await_copies() { asm volatile("cp.async.wait_group 0;" ::: "memory"); }

// Calls visit(offset in the tile, pixel of the source or -1) for each of this thread's places.
template <class Visit>
INLINE void for_sources(const Sizes& s, const Origin& at, Visit visit) {
    int top = at.y * STRIDE - s.pad_h, left = at.x * STRIDE - s.pad_w;
    UNROLLED (int first = 0; first < TILE_PIXELS; first += 32) {
        u32 place = first + threadIdx.x / WARPS, line = place / TILE_W;
        u32 x = left + place % TILE_W, y = top + (IMAGES > 1 ? line % TILE_H : line), image = at.image + (IMAGES > 1 ? line / TILE_H : 0);
        bool inside = x / SPREAD < s.source_w && y / SPREAD < s.source_h && (x | y) % SPREAD == 0;
        inside &= (IMAGES == 1 || image < s.images) && own_channel() < s.channels;
        if (first + 32 <= TILE_PIXELS || place < TILE_PIXELS)
            visit(first * PIXEL + own_offset(), inside ? int((image * s.source_h + y / SPREAD) * s.source_w + x / SPREAD) : -1);
    }
}

INLINE void load_tile(u8* tile, const T* source, const Sizes& s, const Origin& at) {
    for_sources(s, at, [&](u32 offset, int pixel) {
        copy_or_zero(shared_address(tile) + offset, source + (pixel < 0 ? 0 : pixel * s.source_pitch + own_channel()), pixel >= 0);
    });
}

// Each thread takes what it has loaded itself, so no barrier comes first. The padding stays zero.
INLINE void apply_prologue(u8* tile, const Sizes& s, const Origin& at, const Prologue::Arguments& a, const Spaced<Prologue>* factors) {
    Prologue::Columns c = factors[threadIdx.x % WARPS].columns;
    At<Prologue::I> place{0, own_channel(), s.channels};
    for_sources(s, at, [&](u32 offset, int pixel) {
        if (pixel < 0) return;
        Prologue::Data data;
        Prologue::fetch(a, place, pixel, data);
        Pack<T, 8>& pack = *reinterpret_cast<Pack<T, 8>*>(tile + offset);
        pack = transformed<Prologue>(a, place, c, data, pack);
    });
}

// Where, in the first row of a tile, the window starts for row `lane % 16` of the products.
INLINE u32 window_offset() {
    int row = threadIdx.x % 16 < IMAGES * WIDE ? threadIdx.x % 16 : 0;
    return (row / WIDE * TILE_H * TILE_W + row % WIDE * STRIDE) * PIXEL + threadIdx.x / 32 / BLOCKS * BLOCKS * 16;
}

// A term is a tap of one row of the window, and one block of 8 of the group's channels.
INLINE constexpr u32 term_offset(int term) { return term / BLOCKS * PIXEL + term % BLOCKS * 16; }

// Terms `term` and `term + 1`: 16 pixels by 8 channels each.
template <bool TRANSPOSED>
INLINE void load_terms(u32 (&a)[4], u32 start, int term) {
    u32 address = start + (threadIdx.x % 32 < 16 || term + 1 == TERMS ? term_offset(term) : term_offset(term + 1));
    if (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(a[0]), "=r"(a[2]), "=r"(a[1]), "=r"(a[3]) : "r"(address) : "memory");
    else if (term + 1 < TERMS)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3]) : "r"(address) : "memory");
    else asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];" : "=r"(a[0]), "=r"(a[1]) : "r"(address) : "memory");
}

// d += a b, over a depth of 16 or of 8. Thread t holds, in d[2 h + e], row t / 4 + 8 h and column t % 4 * 2 + e.
INLINE void multiply(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
INLINE void multiply(float (&d)[4], const u32 (&a)[4], u32 b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32." TYPE "." TYPE ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(b));
}

// The channel that is at `place` of a term's 8, for this warp.
INLINE int term_channel(int term, int place) {
    return (blockIdx.x * WARPS + threadIdx.x / 32 / BLOCKS * BLOCKS + term % BLOCKS) * 8 + place;
}
