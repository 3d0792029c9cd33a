// Max and average pooling over channels-last images. The window is fixed at compile time: size KH by KW,
// stride SH, SW, padding PH, PW, dilation DH, DW. A thread takes WIDTH adjacent channels.
// Max pooling saves each winner's place in its window, as a WINNER: one byte, for windows of up to 256.
#include "strided.cuh"

#define HAS_PAIRED_COMPARISONS (__CUDA_ARCH__ >= 900)

enum Mode { MAX, AVERAGE_WITH_PADDING, AVERAGE_WITHOUT_PADDING };

struct Sizes {
    Divisor groups, columns, rows;  // of the threads
    int channels, height, width, out_height, out_width;
};

// Splits a thread's number into image, row, column and first channel. False if it is beyond the last.
INLINE bool place(i64 count, const Sizes& s, I& image, int& row, int& column, int& channel) {
    image = I(blockIdx.x) * 256 + I(threadIdx.x);
    if (image >= count) return false;
    channel = s.groups.take(image) * WIDTH, column = s.columns.take(image), row = s.rows.take(image);
    return true;
}

// The divisor never counts what hangs over the padded edge.
INLINE A divisor(const Sizes& s, int i, int j) {
    int top = i * SH - PH, left = j * SW - PW;
    if (MODE == AVERAGE_WITH_PADDING)
        return (min(top + KH, s.height + PH) - top) * (min(left + KW, s.width + PW) - left);
    return (min(top + KH, s.height) - max(top, 0)) * (min(left + KW, s.width) - max(left, 0));
}

constexpr int ROWS_UNROLLED = KH * KW <= 49 ? KH : 1, COLUMNS_UNROLLED = KW <= 16 ? KW : 4;

typedef Pack<T, WIDTH> Pixel;

// Calls visit(tap, pixel) for each tap, by rows. Those outside the image get `padding`.
template <int ROWS, int COLUMNS, class Visit>
INLINE void for_taps(const Sizes& s, const T* corner, int top, int left, float padding, Visit visit) {
#pragma unroll ROWS
    for (int u = 0; u < KH; ++u) {
#pragma unroll COLUMNS
        for (int v = 0; v < KW; ++v) {
            Pixel pixel;
            UNROLLED (int c = 0; c < WIDTH; ++c) pixel.at[c] = T(padding);
            if (u32(top + u * DH) < u32(s.height) && u32(left + v * DW) < u32(s.width))
                pixel = fetch<WIDTH>(corner + (I(u * DH) * s.width + v * DW) * s.channels);
            visit(u * KW + v, pixel);
        }
    }
}

// The largest value of each channel so far, and the first tap that had it. A NaN spoils only the tap.
template <class E, int N, bool PAIRED = HAS_PAIRED_COMPARISONS && sizeof(E) == 2 && N % 2 == 0 && KH * KW < 65536>
struct Leader {
    A value[N];
    int tap[N];

    INLINE Leader(int first) { UNROLLED (int c = 0; c < N; ++c) value[c] = -INFINITE, tap[c] = first; }
    INLINE void meet(int at, const Pack<E, N>& pixel) {
        UNROLLED (int c = 0; c < N; ++c) {
            if (A(pixel.at[c]) > value[c]) tap[c] = at;
            value[c] = maximum(value[c], A(pixel.at[c]));
        }
    }
    INLINE A largest(int c) const { return value[c]; }
    INLINE int winner(int c) const { return tap[c]; }
};

#if HAS_PAIRED_COMPARISONS
// Two 16-bit channels to an instruction. One by one, comparing takes longer than the memory traffic.
template <class E, int N>
struct Leader<E, N, true> {
    u32 values[N / 2], taps[N / 2];

    INLINE Leader(int first) {
        UNROLLED (int c = 0; c < N / 2; ++c) values[c] = E(-INFINITE).bits * 0x10001u, taps[c] = first * 0x10001u;
    }
    INLINE static u32 raise(u32& best, u32 pair, f16) {
        u32 beaten;
        asm("set.gt.u32.f16x2 %0, %2, %1; max.NaN.f16x2 %1, %1, %2;" : "=&r"(beaten), "+r"(best) : "r"(pair));
        return beaten;
    }
    INLINE static u32 raise(u32& best, u32 pair, bf16) {
        u32 beaten;
        asm("set.gt.u32.bf16x2 %0, %2, %1; max.NaN.bf16x2 %1, %1, %2;" : "=&r"(beaten), "+r"(best) : "r"(pair));
        return beaten;
    }
    INLINE void meet(int at, const Pack<E, N>& pixel) {
        u32 pairs[N / 2];
        memcpy(pairs, &pixel, sizeof pairs);
        UNROLLED (int c = 0; c < N / 2; ++c) {
            u32 beaten = raise(values[c], pairs[c], E());
            taps[c] = at * 0x10001u & beaten | taps[c] & ~beaten;
        }
    }
    INLINE A largest(int c) const {
        E value;
        value.bits = values[c / 2] >> c % 2 * 16;
        return value;
    }
    INLINE int winner(int c) const { return taps[c / 2] >> c % 2 * 16 & 0xffff; }
};
#endif

KERNEL(256) pool_forward(i64 count, Sizes s, T* y, WINNER* winners, const T* x) {
    wait_for_inputs();
    I image;
    int i, j, channel;
    if (!place(count, s, image, i, j, channel)) return;
    int top = i * SH - PH, left = j * SW - PW;
    const T* corner = x + (((image * s.height + top) * s.width + left) * s.channels + channel);
    I offset = (I(blockIdx.x) * 256 + I(threadIdx.x)) * WIDTH;
    A result[WIDTH] = {};
    if (MODE == MAX) {
        // Starting from the first tap inside the image makes that tap the winner of a window of -inf.
        Leader<T, WIDTH> leader((top < 0 ? (DH - 1 - top) / DH : 0) * KW + (left < 0 ? (DW - 1 - left) / DW : 0));
        for_taps<ROWS_UNROLLED, COLUMNS_UNROLLED>(s, corner, top, left, -INFINITE,
                                                  [&](int tap, const Pixel& pixel) { leader.meet(tap, pixel); });
        int winner[WIDTH];
        bool spoilt = false;
        UNROLLED (int c = 0; c < WIDTH; ++c) {
            result[c] = leader.largest(c), winner[c] = result[c] == result[c] ? leader.winner(c) : KH * KW;
            spoilt |= result[c] != result[c];
        }
        if (spoilt) for_taps<1, 1>(s, corner, top, left, 0, [&](int tap, const Pixel& pixel) {
            UNROLLED (int c = 0; c < WIDTH; ++c) if (A(pixel.at[c]) != A(pixel.at[c])) winner[c] = min(winner[c], tap);
        });
        store(winners + offset, winner);
    } else {
        for_taps<ROWS_UNROLLED, COLUMNS_UNROLLED>(s, corner, top, left, 0, [&](int, const Pixel& pixel) {
            UNROLLED (int c = 0; c < WIDTH; ++c) result[c] += A(pixel.at[c]);
        });
        UNROLLED (int c = 0; c < WIDTH; ++c) result[c] /= divisor(s, i, j);
    }
    store(y + offset, result);
}

// A gather, so there are no atomics and the bits repeat. A thread takes a patch of PATCH_H by PATCH_W pixels
// of the padded image: one stride, or else one pixel. With a patch of one stride, which tap of which window
// falls on which pixel is known at compile time, and each window is loaded once for the whole patch.
KERNEL(256) pool_backward(i64 count, Sizes s, T* dx, const T* dy, const WINNER* winners) {
    wait_for_inputs();
    I image;
    int patch_row, patch_column, channel;
    constexpr int SKIP_H = PH / PATCH_H, SKIP_W = PW / PATCH_W;  // patches that lie wholly in the padding
    if (!place(count, s, image, patch_row, patch_column, channel)) return;
    int top = (patch_row + SKIP_H) * PATCH_H, left = (patch_column + SKIP_W) * PATCH_W;
    int phase_h = PATCH_H == SH ? 0 : top % SH, phase_w = PATCH_W == SW ? 0 : left % SW;
    constexpr int BACK_H = (KH - 1) * DH / SH, BACK_W = (KW - 1) * DW / SW;
    constexpr int UP_UNROLLED = (BACK_H + 1) * (BACK_W + 1) <= 25 ? BACK_H + 1 : 1;
    constexpr int BACK_UNROLLED = BACK_W < 8 ? BACK_W + 1 : 1;
    A sums[PATCH_H][PATCH_W][WIDTH] = {};
#pragma unroll UP_UNROLLED
    for (int up = BACK_H; up >= 0; --up) {
#pragma unroll BACK_UNROLLED
        for (int back = BACK_W; back >= 0; --back) {
            int i = top / SH - up, j = left / SW - back;
            bool exists = i >= 0 && i < s.out_height && j >= 0 && j < s.out_width;
            i = min(max(i, 0), s.out_height - 1), j = min(max(j, 0), s.out_width - 1);
            I offset = ((image * s.out_height + i) * s.out_width + j) * s.channels + channel;
            A gradient[WIDTH];
            int winner[WIDTH];
            load(gradient, dy + offset);
            if (MODE == MAX) load(winner, winners + offset);
            else UNROLLED (int c = 0; c < WIDTH; ++c) gradient[c] /= divisor(s, i, j);
            UNROLLED (int a = 0; a < PATCH_H; ++a) UNROLLED (int b = 0; b < PATCH_W; ++b) {
                int u = phase_h + a + up * SH, v = phase_w + b + back * SW;
                if (u % DH || v % DW || u / DH >= KH || v / DW >= KW) continue;
                UNROLLED (int c = 0; c < WIDTH; ++c)
                    if (exists && (MODE != MAX || winner[c] == u / DH * KW + v / DW)) sums[a][b][c] += gradient[c];
            }
        }
    }
    UNROLLED (int a = 0; a < PATCH_H; ++a) UNROLLED (int b = 0; b < PATCH_W; ++b) {
        int row = top + a - PH, column = left + b - PW;
        if (row >= 0 && row < s.height && column >= 0 && column < s.width)
            store(dx + ((image * s.height + row) * s.width + column) * s.channels + channel, sums[a][b]);
    }
}
