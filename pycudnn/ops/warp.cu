// Warping an image along a flow, through a K by K filter for each pixel (FILTERED) or plainly (BILINEAR).
//   T   the image's type     P   the filter's type
// A thread takes WIDTH adjacent channels at a time, every LANES * WIDTH channels. Where blocks share a tile,
// each takes SHARE channels.
#include "flow.cuh"

#define OVER_WINDOW OVER_TAPS(u) OVER_TAPS(v)

INLINE int first_channel() { return blockIdx.y * SHARE + threadIdx.x % LANES * WIDTH; }
INLINE int end_channel(const Sizes& s) { return gridDim.y == 1 ? s.channels : min(s.channels, int(blockIdx.y + 1) * SHARE); }

#define OVER_CHANNELS for (int c = first_channel(); c < end_channel(s); c += LANES * WIDTH)

INLINE A filter_tap(const Strided<const P>& filter, int image, int y, int x, int u, int v) {
    return RULE == FILTERED ? A(*filter.at(image, u * K + v, y, x)) : A(1);
}

#if defined(warp_forward_IS_WANTED)

KERNEL(256, BLOCKS) warp_forward(Sizes s, Strided<T> out, Strided<const T> image, Strided<const F> flow,
                         Strided<const P> filter) {
    wait_for_inputs();
    Pixel p(s);
    if (!p.exists) return;
    A weights[K][K];
    OVER_WINDOW weights[u][v] = filter_tap(filter, p.image, p.y, p.x, u, v);
    Landing to(s, flow, p.image, p.y, p.x);
    I offsets[K][K];
    OVER_WINDOW {
        weights[u][v] *= to.down(u) * to.along(v);
        offsets[u][v] = to.row(s, u) * I(image.step[2]) + to.column(s, v) * I(image.step[3]);
    }
    OVER_CHANNELS {
        A sums[WIDTH] = {};
        const T* plane = image.at(p.image, c);
        if (to.live) OVER_WINDOW {
            A values[WIDTH];
            load(values, plane + offsets[u][v]);
            UNROLLED (int i = 0; i < WIDTH; ++i) sums[i] += weights[u][v] * values[i];
        }
        else if (RULE == FILTERED) load(sums, image.at(p.image, c, p.y, p.x));
        store(out.at(p.image, c, p.y, p.x), sums);
    }
}

#elif defined(warp_image_gradient_IS_WANTED)

// A gather over the flow's lists. A thread keeps the sums of all its channels, so it walks the lists once.
KERNEL(256, BLOCKS) warp_image_gradient(Sizes s, Strided<T> d_image, Strided<const T> gradient, Strided<const F> flow,
                                Strided<const P> filter, Lists lists) {
    constexpr int STRIDE = LANES * WIDTH, TURNS = SHARE / STRIDE;
    wait_for_inputs();
    Pixel p(s);
    if (!p.exists) return;
    int first = first_channel(), end = end_channel(s);
    A sums[TURNS][WIDTH] = {};
    auto add = [&](int y, int x, A weight) {
        const T* source = gradient.at(p.image, first, y, x);
        UNROLLED (int turn = 0; turn < TURNS; ++turn) {
            A values[WIDTH] = {};
            if (first + turn * STRIDE < end) load(values, source + turn * STRIDE * I(gradient.step[1]));
            UNROLLED (int i = 0; i < WIDTH; ++i) sums[turn][i] += weight * values[i];
        }
    };
    if (RULE == FILTERED && !Landing(s, flow, p.image, p.y, p.x).live) add(p.y, p.x, 1);
    for_arrivals(s, lists, p, [&](int y, int x, int u, int v) {
        Landing to(s, flow, p.image, y, x);
        add(y, x, to.down(u) * to.along(v) * filter_tap(filter, p.image, y, x, u, v));
    });
    UNROLLED (int turn = 0; turn < TURNS; ++turn)
        if (first + turn * STRIDE < end) store(d_image.at(p.image, first + turn * STRIDE, p.y, p.x), sums[turn]);
}

#else

// The gradients of flow and filter, either of which may be null, from one pass over the image.
// With SCATTER it also adds the image's gradient to zeros, by atomics. That saves a second reading of the
// filter, which is most of the traffic when channels are few. Where the next thread's window is one pixel
// further on, as it mostly is, a thread hands it their common taps, and so makes one atomic for a row of K.
KERNEL(256, BLOCKS) warp_backward(Sizes s, Strided<T> d_image, Strided<F> d_flow, Strided<P> d_filter,
                          Strided<const T> gradient, Strided<const T> image, Strided<const F> flow,
                          Strided<const P> filter) {
    wait_for_inputs();
    Pixel p(s);
    A taps[K][K], products[K][K] = {};
    if (SCATTER) OVER_WINDOW taps[u][v] = filter_tap(filter, p.image, p.y, p.x, u, v);
    Landing to(s, flow, p.image, p.y, p.x);
    bool live = to.live && p.exists;
#if SCATTER
    int cell = live ? to.y0 * (s.width + 1) + to.x0 : -2;
    bool hands_on = __shfl_down_sync(~0u, cell, 1) == cell + 1, receives = __shfl_up_sync(~0u, cell, 1) == cell - 1;
#endif
    OVER_CHANNELS {
        A g[WIDTH];
        load(g, gradient.at(p.image, c, p.y, p.x));
        const T* plane = image.at(p.image, c);
        if (d_flow.data || d_filter.data) OVER_WINDOW {
            A values[WIDTH];
            load(values, plane + (to.row(s, u) * I(image.step[2]) + to.column(s, v) * I(image.step[3])));
            UNROLLED (int i = 0; i < WIDTH; ++i) products[u][v] += g[i] * values[i];
        }
#if SCATTER
        OVER_TAPS(u) {
            A carried = 0;
            OVER_TAPS(back) {
                int v = K - 1 - back;
                A sum = carried + g[0] * (to.down(u) * to.along(v) * taps[u][v]);
                if (live && (v == 0 || !hands_on)) atomicAdd(d_image.at(p.image, c, to.row(s, u), to.column(s, v)), sum);
                if (v > 0) carried = __shfl_up_sync(~0u, sum, 1), carried = receives ? carried : A(0);
            }
        }
        if (RULE == FILTERED && p.exists && !live) atomicAdd(d_image.at(p.image, c, p.y, p.x), g[0]);
#endif
    }
    if (!SCATTER && d_flow.data) OVER_WINDOW taps[u][v] = filter_tap(filter, p.image, p.y, p.x, u, v);
    bool writes = p.exists && threadIdx.x % LANES == 0;
    A dx = 0, dy = 0;
    OVER_WINDOW {
        A product = sum_across<LANES>(products[u][v]);
        if (writes && d_filter.data)
            *d_filter.at(p.image, u * K + v, p.y, p.x) = P(live ? to.down(u) * to.along(v) * product : A(0));
        if (!d_flow.data) continue;
        product *= taps[u][v];
        dx += (v < HALF ? -product : product) * to.down(u), dy += (u < HALF ? -product : product) * to.along(v);
    }
    if (writes && d_flow.data) {
        *d_flow.at(p.image, 0, p.y, p.x) = F(live ? dx : A(0));
        *d_flow.at(p.image, 1, p.y, p.x) = F(live ? dy : A(0));
    }
}

#endif
