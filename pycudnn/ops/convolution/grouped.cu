// The forward pass of grouped.cuh or, with FLIPPED weights, the gradient of its input. A block takes every
// gridDim.y-th tile, from the last one up. The results go back through the tile, so that the epilogue too moves 16
// bytes at a time. Its sums are over all pixels or, if PER_IMAGE, over those of each image.
// EMPTY_LINES is the parity of the lines that SPREAD leaves all zero, or -1 unless that is the same in every tile.
#include "grouped.cuh"

constexpr int SUMS = Epilogue::SUMS, RESULTS = IMAGES * HIGH * WIDE, ROUNDS = (RESULTS + 31) / 32;

// `to` is (SUMS, pitch).
INLINE void add_up(float (&sums)[SUMS ? SUMS : 1][8], u8* memory, float* to, int pitch, int channels) {
    float* shared = reinterpret_cast<float*>(memory);
    __syncthreads();
    UNROLLED (int k = 0; k < SUMS; ++k) {
        store(shared + (k * THREADS + threadIdx.x) * 8, sums[k]);
        UNROLLED (int i = 0; i < 8; ++i) sums[k][i] = 0;
    }
    __syncthreads();
    for (int place = threadIdx.x; place < SUMS * WARPS * 8; place += THREADS) {
        int k = place / (WARPS * 8), column = place % (WARPS * 8), channel = blockIdx.x * WARPS * 8 + column;
        float total = 0;
        UNROLLED (int row = 0; row < 32; ++row) total += shared[(k * THREADS + row * WARPS) * 8 + column];
        if (channel < channels) to[k * pitch + channel] = total;
    }
}

// `partials` is (gridDim.y, SUMS, channels), or (tiles in an image, SUMS, images, channels).
KERNEL(THREADS, RESIDENT) grouped(const T* source, const T* weights, const __grid_constant__ Sizes s,
                                  Prologue::Arguments before, Epilogue::Arguments after, float* partials) {
    typedef Epilogue::I I;
    extern __shared__ uint4 dynamic[];
    __shared__ Spaced<Prologue> factors[WARPS];
    __shared__ Spaced<Epilogue> coefficients[WARPS];
    u8* memory = reinterpret_cast<u8*>(dynamic);
    int number = s.tiles - 1 - blockIdx.y, lane = threadIdx.x % 32, plane = (blockIdx.x * WARPS + threadIdx.x / 32) * 8 + lane / 4;
    wait_for_inputs();
    load_tile(memory, source, s, Origin(s, number));
    end_copies();

    u32 b[KH][TERMS];
    UNROLLED (int row = 0; row < KH; ++row) UNROLLED (int term = 0; term < TERMS; ++term) {
        int tap = FLIPPED ? KH * KW - 1 - (row * KW + term / BLOCKS) : row * KW + term / BLOCKS;
        b[row][term] = 0;
        UNROLLED (int e = 0; e < 2; ++e) {
            int channel = term_channel(term, lane % 4 * 2 + e), filter = FLIPPED ? channel : plane;
            if (plane < s.channels && channel / GROUP == plane / GROUP)
                b[row][term] |= u32(weights[(filter * (KH * KW) + tap) * GROUP + (FLIPPED ? plane : channel) % GROUP].bits) << 16 * e;
        }
    }
    if (threadIdx.x < WARPS && own_channel() < s.channels) {
        Prologue::begin(before, At<Prologue::I>{0, own_channel(), s.channels}, factors[threadIdx.x].columns);
        if (!PER_IMAGE) Epilogue::begin(after, At<I>{0, own_channel(), s.channels}, coefficients[threadIdx.x].columns);
    }
    if (PROLOGUE) __syncthreads();

    float sums[SUMS ? SUMS : 1][8] = {};
    for (u32 offset = 0; number >= 0; number -= gridDim.y, offset = SLOT - offset) {
        u8* tile = memory + offset;
        Origin at(s, number);
        await_copies();
        if (PROLOGUE) apply_prologue(tile, s, at, before, factors);
        __syncthreads();  // this tile is whole, and everyone has left the other
        if (number >= gridDim.y) load_tile(memory + (SLOT - offset), source, s, Origin(s, number - gridDim.y));
        end_copies();

        float d[HIGH][4] = {};
        u32 start = shared_address(tile) + window_offset();
        UNROLLED (int line = 0; line < TILE_H; ++line) UNROLLED (int term = 0; term < TERMS; term += 2) {
            if (line % 2 == EMPTY_LINES) continue;
            u32 a[4];
            load_terms<false>(a, start + line * TILE_W * PIXEL, term);
            UNROLLED (int row = 0; row < KH; ++row) {
                int y = (line - row) / STRIDE;
                if (line < row || (line - row) % STRIDE || y >= HIGH) continue;
                if (term + 1 < TERMS) multiply(d[y], a, b[row][term], b[row][term + (term + 1 < TERMS)]);
                else multiply(d[y], a, b[row][term]);
            }
        }
        if (BLOCKS > 1) __syncthreads();  // otherwise no other warp has read this one's channels
        else __syncwarp();
        UNROLLED (int half = 0; half < 2; ++half) {
            int row = lane / 4 + 8 * half;
            u8* to = tile + (row / WIDE * HIGH * WIDE + row % WIDE) * PIXEL + threadIdx.x / 32 * 16 + lane % 4 * 4;
            UNROLLED (int y = 0; y < HIGH; ++y) {
                float pair[] = {d[y][2 * half], d[y][2 * half + 1]};
                if (row < IMAGES * WIDE) store(reinterpret_cast<T*>(to + y * WIDE * PIXEL), pair);
            }
        }

        At<I> place{PER_IMAGE ? at.image : 0, own_channel(), s.channels};
        auto pixel = [&](int round) {  // negative if there is none
            u32 result = round * 32 + threadIdx.x / WARPS, line = result / WIDE;
            int x = at.x + result % WIDE, y = at.y + line % HIGH, image = at.image + line / HIGH;
            bool inside = result < RESULTS && x < s.result_w && y < s.result_h && image < s.images && place.column < s.channels;
            return inside ? ((PER_IMAGE ? 0 : image * s.result_h) + y) * s.result_w + x : -1;
        };
        Epilogue::Data data[ROUNDS];
        UNROLLED (int round = 0; round < ROUNDS; ++round) if (pixel(round) >= 0) Epilogue::fetch(after, place, pixel(round), data[round]);
        Epilogue::Columns c;
        if (PER_IMAGE && place.column < s.channels) Epilogue::begin(after, place, c);
        __syncthreads();
        if (!PER_IMAGE) c = coefficients[threadIdx.x % WARPS].columns;
        UNROLLED (int round = 0; round < ROUNDS; ++round) {
            if (pixel(round) < 0) continue;
            float given[1][8];
            Nothing nothing;
            load(given[0], reinterpret_cast<T*>(tile + round * 32 * PIXEL + own_offset()));
            Epilogue::visit(after, place, pixel(round), c, data[round], sums, given, nothing);
        }
        if (PER_IMAGE) {
            int share = number % (s.across.size * s.down.size), pitch = s.images * s.channels;
            add_up(sums, tile, partials + share * SUMS * pitch + at.image * s.channels, pitch, s.channels);
        }
    }
    if (SUMS && !PER_IMAGE) add_up(sums, memory, partials + blockIdx.y * SUMS * s.channels, s.channels, s.channels);
}
