// Where a flow field sends each pixel, and the inverse: which pixels it sends near a given one.
//   F   the flow's type     A   the type of coordinates and sums     RULE   which pixels take part
//   K   the side of the window around where a pixel lands
// A block is a tile of pixels, with LANES adjacent threads on each.
#include "strided.cuh"

enum Rule { FILTERED, BILINEAR, PROJECTED };

constexpr int TILE_WIDTH = LANES <= 2 ? 32 : 8, TILE_HEIGHT = 256 / LANES / TILE_WIDTH;
constexpr int HALF = K / 2, TAPS_UNROLLED = K <= 6 ? K : 1;

#define OVER_TAPS(tap) _Pragma("unroll TAPS_UNROLLED") for (int tap = 0; tap < K; ++tap)

struct Sizes {
    Divisor tiles_across, tiles_down, columns;
    int channels, height, width;
};

struct Pixel {
    int image, y, x;
    bool exists;  // those beyond the edge repeat the last, so that they can load and shuffle like the rest

    INLINE Pixel(const Sizes& s) {
        image = blockIdx.x;
        x = s.tiles_across.take(image) * TILE_WIDTH + threadIdx.x / LANES % TILE_WIDTH;
        y = s.tiles_down.take(image) * TILE_HEIGHT + threadIdx.x / LANES / TILE_WIDTH;
        exists = x < s.width && y < s.height;
        x = min(x, s.width - 1), y = min(y, s.height - 1);
    }
};

struct Landing {
    A fx, fy, alpha, beta;
    int x0, y0;  // the cell; the pixel's own if it is not live
    bool live;

    INLINE Landing(const Sizes& s, const Strided<const F>& flow, int image, int y, int x) {
        const F* vector = flow.at(image, 0, y, x);
        fx = A(vector[0]), fy = A(vector[I(flow.step[1])]);
        A X = x + fx, Y = y + fy;
        live = X >= 0 && Y >= 0 && (RULE == BILINEAR ? X < s.width && Y < s.height : X <= s.width - 1 && Y <= s.height - 1);
        if (RULE == FILTERED) live = live && 2 * fabs(fx) < s.width && 2 * fabs(fy) < s.height;
        x0 = live ? int(X) : x, y0 = live ? int(Y) : y;
        alpha = X - x0, beta = Y - y0;
    }

    INLINE int row(const Sizes& s, int u) const { return min(max(y0 + 1 - HALF + u, 0), s.height - 1); }
    INLINE int column(const Sizes& s, int v) const { return min(max(x0 + 1 - HALF + v, 0), s.width - 1); }
    INLINE A down(int u) const { return u < HALF ? 1 - beta : beta; }
    INLINE A along(int v) const { return v < HALF ? 1 - alpha : alpha; }
};

// For each cell, a linked list of the pixels that land in it; -1 ends a list. With these, a scatter becomes a
// gather: one integer atomic for each pixel in place of a floating-point one for each tap and channel.
struct Lists {
    int *first, *next;

    INLINE Lists of(const Sizes& s, int image) const {
        i64 start = i64(image) * s.height * s.width;
        return {first + start, next + start};
    }
};

// Calls visit(y, x, u, v) for each pixel (y, x) whose tap (u, v) falls on this one, or is clamped onto it.
template <class Visit>
INLINE void for_arrivals(const Sizes& s, Lists lists, const Pixel& here, Visit visit) {
    lists = lists.of(s, here.image);
    int top = here.y ? here.y : min(0, 1 - HALF), bottom = here.y + (here.y == s.height - 1 ? K - HALF : 0);
    int left = here.x ? here.x : min(0, 1 - HALF), right = here.x + (here.x == s.width - 1 ? K - HALF : 0);
    for (int row = top; row <= bottom; ++row)
        for (int column = left; column <= right; ++column)
#pragma unroll 1
            for (int u = 0; u < K; ++u) {
                int y0 = row - 1 + HALF - u, heads[K];
                OVER_TAPS(v) {
                    int x0 = column - 1 + HALF - v;
                    heads[v] = u32(y0) < u32(s.height) && u32(x0) < u32(s.width) ? lists.first[y0 * s.width + x0] : -1;
                }
                OVER_TAPS(v)
                    for (int pixel = heads[v]; pixel >= 0;) {
                        int y = pixel, x = s.columns.take(y);
                        pixel = lists.next[pixel];
                        visit(y, x, u, v);
                    }
            }
}

// The same walk, shared by a pixel's LANES threads so that their loads overlap: each takes every LANES-th cell.
// Every thread of a warp must call `advance` and `share`.
struct Arrivals {
    int pixel = -1, y, x, u, v;  // what this thread has found, unless `pixel` is negative
    Lists lists;
    int top, left, rows, columns, row = 0, column = 0, tap = threadIdx.x % LANES;

    INLINE Arrivals(const Sizes& s, Lists all, const Pixel& here) : lists(all.of(s, here.image)) {
        top = here.y ? here.y : min(0, 1 - HALF), left = here.x ? here.x : min(0, 1 - HALF);
        rows = here.exists ? here.y + (here.y == s.height - 1 ? K - HALF : 0) - top + 1 : 0;
        columns = here.x + (here.x == s.width - 1 ? K - HALF : 0) - left + 1;
    }

    // False once no thread of the warp finds any more.
    INLINE bool advance(const Sizes& s) {
        if (pixel >= 0) pixel = lists.next[pixel];
        for (; pixel < 0; tap += LANES) {
            for (; tap >= K * K; tap -= K * K)
                if (++column == columns) column = 0, ++row;
            if (row >= rows) break;
            u = tap / K, v = tap % K;
            int y0 = top + row - 1 + HALF - u, x0 = left + column - 1 + HALF - v;
            if (u32(y0) < u32(s.height) && u32(x0) < u32(s.width)) pixel = lists.first[y0 * s.width + x0];
        }
        y = max(pixel, 0), x = s.columns.take(y);
        return __any_sync(~0u, pixel >= 0);
    }

    // Calls visit(lane, its pixel) for each of the LANES that has found one. Then, while other pixels of the warp
    // have more, it calls visit(LANES, -1).
    template <class Visit>
    INLINE void share(Visit visit) const {
        u32 finders = __ballot_sync(~0u, pixel >= 0) >> threadIdx.x % 32 / LANES * LANES & (1u << LANES) - 1;
        for (; __any_sync(~0u, finders); finders &= finders - 1) {
            int finder = finders ? __ffs(finders) - 1 : LANES, found = __shfl_sync(~0u, pixel, finder, LANES);
            visit(finder, finders ? found : -1);
        }
    }
};
