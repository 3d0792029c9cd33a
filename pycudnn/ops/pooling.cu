// Max and average pooling over channels-last images. The window is fixed at compile time: size KH by KW,
// stride SH, SW, padding PH, PW, dilation DH, DW. A thread takes WIDTH adjacent channels.
// Max pooling saves each winner's place in its window, as a WINNER: one byte, for windows of up to 256.
#include "common.cuh"

enum Mode { MAX, AVERAGE_WITH_PADDING, AVERAGE_WITHOUT_PADDING };

struct Sizes {
    int channels, height, width, out_height, out_width;
};

// Splits a thread's number into image, row, column and first channel. False if it is beyond the last.
INLINE bool place(i64 count, int channels, int rows, int columns, I& image, int& row, int& column, int& channel) {
    I index = I(blockIdx.x) * 256 + I(threadIdx.x);
    if (index >= count) return false;
    channel = index % (channels / WIDTH) * WIDTH, index /= channels / WIDTH;
    column = index % columns, index /= columns;
    row = index % rows, image = index / rows;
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

KERNEL(256) pool_forward(i64 count, Sizes s, T* y, WINNER* winners, const T* x) {
    wait_for_inputs();
    I image;
    int i, j, channel;
    if (!place(count, s.channels, s.out_height, s.out_width, image, i, j, channel)) return;
    int top = i * SH - PH, left = j * SW - PW;
    // Starting from the first tap inside the image makes that tap the winner of a window of -inf.
    int first = (top < 0 ? (DH - 1 - top) / DH : 0) * KW + (left < 0 ? (DW - 1 - left) / DW : 0);
    A result[WIDTH];
    int winner[WIDTH];
    UNROLLED (int c = 0; c < WIDTH; ++c) result[c] = MODE == MAX ? -INFINITE : 0, winner[c] = first;
#pragma unroll ROWS_UNROLLED
    for (int u = 0; u < KH; ++u) {
#pragma unroll COLUMNS_UNROLLED
        for (int v = 0; v < KW; ++v) {
            int row = top + u * DH, column = left + v * DW;
            bool inside = row >= 0 && row < s.height && column >= 0 && column < s.width;
            // Loading from a clamped place, without a branch, lets all the window's loads be in flight at once.
            row = min(max(row, 0), s.height - 1), column = min(max(column, 0), s.width - 1);
            A values[WIDTH];
            load(values, x + ((image * s.height + row) * s.width + column) * s.channels + channel);
            UNROLLED (int c = 0; c < WIDTH; ++c) {
                if (MODE != MAX) result[c] += inside ? values[c] : A(0);
                else if (inside && !(values[c] <= result[c]) && result[c] == result[c])
                    result[c] = values[c], winner[c] = u * KW + v;
            }
        }
    }
    I offset = ((image * s.out_height + i) * s.out_width + j) * s.channels + channel;
    if (MODE == MAX) store(winners + offset, winner);
    else UNROLLED (int c = 0; c < WIDTH; ++c) result[c] /= divisor(s, i, j);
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
    int rows = (s.height + PH + PATCH_H - 1) / PATCH_H - SKIP_H;
    int columns = (s.width + PW + PATCH_W - 1) / PATCH_W - SKIP_W;
    if (!place(count, s.channels, rows, columns, image, patch_row, patch_column, channel)) return;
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
