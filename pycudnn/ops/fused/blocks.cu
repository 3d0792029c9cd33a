// Between an image with few CHANNELS, of type PIXEL and any strides, and its packed blocks of BH by BW pixels, of type
// T. A block's pixels lie by rows along DEPTH channels, with zeros in the rest. There are COPIES of the batch, each
// moved SHIFT pixels further to the right.
#include "strided.cuh"

struct Sizes {
    Divisor columns, rows;  // of the threads
    int images, height, width, top, left, block_rows, block_columns;
};

// A thread writes 8 channels of a block.
KERNEL(256) to_blocks(i64 count, Sizes s, T* blocks, Strided<const PIXEL> image) {
    wait_for_inputs();
    I index = I(blockIdx.x) * 256 + I(threadIdx.x), n = index / (DEPTH / 8);
    if (index >= count) return;
    int part = index % (DEPTH / 8), x = s.columns.take(n) * BW - s.left, y = s.rows.take(n) * BH - s.top;
    if (COPIES > 1) x -= n / s.images * SHIFT, n %= s.images;
    float values[8];
    UNROLLED (int i = 0; i < 8; ++i) {
        u32 place = part * 8 + i, c = place % CHANNELS, pixel = place / CHANNELS;
        u32 row = y + pixel / BW, column = x + pixel % BW;
        values[i] = pixel < BH * BW && row < s.height && column < s.width ? float(*image.at(n, c, row, column)) : 0;
    }
    store(blocks + index * 8, values);
}

// The adjoint. A thread writes a pixel or, if it ADDS, accumulates `scale` times channel blockIdx.y of one.
KERNEL(256) from_blocks(i64 count, Sizes s, Strided<PIXEL> image, const T* blocks, const float* bias, double scale) {
    wait_for_inputs();
    I n = I(blockIdx.x) * 256 + I(threadIdx.x);
    if (n >= count) return;
    int x = s.columns.take(n), y = s.rows.take(n);
    constexpr int OWN = ADDS ? 1 : CHANNELS;
    float sums[OWN];
    UNROLLED (int c = 0; c < OWN; ++c) sums[c] = bias ? bias[blockIdx.y + c] : 0;
    UNROLLED (int copy = 0; copy < COPIES; ++copy) {
        u32 row = y + s.top, column = x + s.left + copy * SHIFT;
        if (row / BH >= s.block_rows || column / BW >= s.block_columns) continue;
        I block = ((copy * s.images + n) * s.block_rows + row / BH) * s.block_columns + column / BW;
        UNROLLED (int c = 0; c < OWN; ++c) sums[c] += float(blocks[block * DEPTH + (row % BH * BW + column % BW) * CHANNELS + blockIdx.y + c]);
    }
    UNROLLED (int c = 0; c < OWN; ++c) {
        PIXEL* to = image.at(n, blockIdx.y + c, y, x);
        *to = PIXEL(ADDS ? float(*to) + float(scale) * sums[c] : sums[c]);
    }
}
