#include "warp.cuh"

// Writes the gradients of flow and filter, either of which may be null. `products` holds each tap's sum over
// channels of gradient times image, and tap(u, v) gives the filter.
template <class Tap>
INLINE void finish(const Pixel& p, const Landing& to, const Strided<F>& d_flow, const Strided<P>& d_filter,
                   const A (&products)[K][K], Tap tap) {
    if (d_flow.data) {
        A dx = 0, dy = 0;
        OVER_WINDOW {
            A product = products[u][v] * tap(u, v);
            dx += (v < HALF ? -product : product) * to.down(u), dy += (u < HALF ? -product : product) * to.along(v);
        }
        *d_flow.at(p.image, 0, p.y, p.x) = F(to.live ? dx : A(0));
        *d_flow.at(p.image, 1, p.y, p.x) = F(to.live ? dy : A(0));
    }
    if (d_filter.data) OVER_WINDOW
        *d_filter.at(p.image, u * K + v, p.y, p.x) = P(to.live ? to.down(u) * to.along(v) * products[u][v] : A(0));
}

#if defined(warp_image_gradient_IS_WANTED)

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

#elif defined(warp_planar_gradient_IS_WANTED)

// The same gather, which also takes each tap's product: a tap arrives at just one pixel, whose threads have all its
// channels. So the image and its gradient are touched only at that pixel, and may lie in planes.
// `gradient` is packed channels-last.
KERNEL(256, BLOCKS) warp_planar_gradient(Sizes s, Strided<T> d_image, Strided<A> products, Strided<const T> gradient,
                                         Strided<const T> image, Strided<const F> flow, Strided<const P> filter,
                                         Lists lists) {
    constexpr int STRIDE = LANES * WIDTH, TURNS = SHARE / STRIDE;
    wait_for_inputs();
    Pixel p(s);
    int first = first_channel(), lane = threadIdx.x % LANES;
    A sums[TURNS][WIDTH] = {}, own[TURNS][WIDTH] = {};
    auto has = [&](int turn) { return turn < TURNS - 1 || first + turn * STRIDE < s.channels; };
    UNROLLED (int turn = 0; turn < TURNS; ++turn) UNROLLED (int i = 0; i < WIDTH; ++i)
        if (has(turn)) own[turn][i] = A(*image.at(p.image, first + turn * STRIDE + i, p.y, p.x));
    const T* pixels = gradient.at(p.image, first);
    auto add = [&](int pixel, A weight) {
        const T* source = pixels + pixel * I(s.channels);
        A values[TURNS][WIDTH] = {}, partial[WIDTH] = {}, product = 0;
        UNROLLED (int turn = 0; turn < TURNS; ++turn) if (has(turn)) load(values[turn], source + turn * STRIDE);
        UNROLLED (int turn = 0; turn < TURNS; ++turn) UNROLLED (int i = 0; i < WIDTH; ++i)
            sums[turn][i] += weight * values[turn][i], partial[i] += own[turn][i] * values[turn][i];
        UNROLLED (int i = 0; i < WIDTH; ++i) product += partial[i];
        return product;
    };
    if (RULE == FILTERED && !Landing(s, flow, p.image, p.y, p.x).live) add(p.y * s.width + p.x, 1);
    for (Arrivals arrival(s, lists, p); arrival.advance(s);) {
        A weight = 0, kept = 0;
        if (arrival.pixel >= 0) {
            Landing to(s, flow, p.image, arrival.y, arrival.x);
            weight = to.down(arrival.u) * to.along(arrival.v) * filter_tap(filter, p.image, arrival.y, arrival.x, arrival.u, arrival.v);
        }
        arrival.share([&](int finder, int pixel) {
            A its_weight = __shfl_sync(~0u, weight, finder, LANES);
            A product = sum_across<LANES>(pixel >= 0 ? add(pixel, its_weight) : A(0));
            if (finder == lane) kept = product;
        });
        if (arrival.pixel >= 0) *products.at(p.image, arrival.u * K + arrival.v, arrival.y, arrival.x) = kept;
    }
    UNROLLED (int turn = 0; turn < TURNS; ++turn) {
        if (!p.exists || !has(turn)) continue;
        T* to = d_image.at(p.image, first + turn * STRIDE, p.y, p.x);
        if (d_image.step[1] == 1) store(to, sums[turn]);
        else UNROLLED (int i = 0; i < WIDTH; ++i) to[i * I(d_image.step[1])] = T(sums[turn][i]);
    }
}

#elif defined(warp_finish_IS_WANTED)

// A pixel that is not live has no products, and `finish` makes nothing of what lies in their place.
KERNEL(256, BLOCKS) warp_finish(Sizes s, Strided<F> d_flow, Strided<P> d_filter, Strided<const A> products,
                                Strided<const F> flow, Strided<const P> filter) {
    wait_for_inputs();
    Pixel p(s);
    if (!p.exists) return;
    Landing to(s, flow, p.image, p.y, p.x);
    A own[K][K];
    OVER_WINDOW own[u][v] = *products.at(p.image, u * K + v, p.y, p.x);
    finish(p, to, d_flow, d_filter, own, [&](int u, int v) { return filter_tap(filter, p.image, p.y, p.x, u, v); });
}

#elif defined(warp_field_gradients_IS_WANTED)

KERNEL(256, BLOCKS) warp_field_gradients(Sizes s, Strided<F> d_flow, Strided<P> d_filter, Strided<const T> gradient,
                                         Strided<const T> image, Strided<const F> flow, Strided<const P> filter) {
    wait_for_inputs();
    Pixel p(s);
    Landing to(s, flow, p.image, p.y, p.x);
    A products[K][K] = {};
#pragma unroll 1
    for (int c = first_channel(); c < s.channels; c += LANES * WIDTH) {
        A g[WIDTH];
        load(g, gradient.at(p.image, c, p.y, p.x));
        for_window(s, image, image.at(p.image, c), to, [&](int u, int v, const T* tap) {
            A values[WIDTH];
            load(values, tap);
            UNROLLED (int i = 0; i < WIDTH; ++i) products[u][v] += g[i] * values[i];
        });
    }
    OVER_WINDOW products[u][v] = sum_across<LANES>(products[u][v]);
    if (p.exists && threadIdx.x % LANES == 0)
        finish(p, to, d_flow, d_filter, products, [&](int u, int v) { return filter_tap(filter, p.image, p.y, p.x, u, v); });
}

#else

// All three gradients of an image of just SHARE channels, where the filter is most of the traffic and should be
// read once. The image's is summed in a shared tile, which is then added to zeros in global memory.
KERNEL(256, BLOCKS) warp_all_gradients(Sizes s, Strided<T> d_image, Strided<F> d_flow, Strided<P> d_filter,
                                       Strided<const T> gradient, Strided<const T> image, Strided<const F> flow,
                                       Strided<const P> filter) {
    __shared__ A tile[SHARE][REGION_TURNS * 256];
    UNROLLED (int turn = 0; turn < REGION_TURNS; ++turn) UNROLLED (int c = 0; c < SHARE; ++c) tile[c][turn * 256 + threadIdx.x] = 0;
    wait_for_inputs();
    Pixel p(s);
    A g[SHARE], taps[K][K];
    UNROLLED (int c = 0; c < SHARE; ++c) g[c] = *gradient.at(p.image, c, p.y, p.x);
    OVER_WINDOW taps[u][v] = filter_tap(filter, p.image, p.y, p.x, u, v);
    Landing to(s, flow, p.image, p.y, p.x);
    Region region(to, to.live && p.exists);
    if (p.exists && (d_flow.data || d_filter.data)) {
        A products[K][K] = {};
        for_window(s, image, image.at(p.image), to, [&](int u, int v, const T* tap) {
            UNROLLED (int c = 0; c < SHARE; ++c) products[u][v] += g[c] * tap[c * I(image.step[1])];
        });
        finish(p, to, d_flow, d_filter, products, [&](int u, int v) { return taps[u][v]; });
    }
    OVER_WINDOW taps[u][v] *= to.down(u) * to.along(v);
    if (region.corner >= 0) {
        OVER_WINDOW UNROLLED (int c = 0; c < SHARE; ++c)
            atomicAdd(&tile[c][region.corner + u * REGION_WIDTH + v], g[c] * taps[u][v]);
    } else if (p.exists && to.live) {
        OVER_WINDOW UNROLLED (int c = 0; c < SHARE; ++c)
            atomicAdd(d_image.at(p.image, c, to.row(s, u), to.column(s, v)), g[c] * taps[u][v]);
    } else if (p.exists && RULE == FILTERED) {
        UNROLLED (int c = 0; c < SHARE; ++c) atomicAdd(d_image.at(p.image, c, p.y, p.x), g[c]);
    }
    __syncthreads();
    for (int turn = 0; turn * 256 < region.height * REGION_WIDTH; ++turn) {
        I offset;
        if (region.serves(s, d_image, turn, offset)) UNROLLED (int c = 0; c < SHARE; ++c) {
            A sum = tile[c][turn * 256 + threadIdx.x];
            if (sum != 0) atomicAdd(d_image.at(p.image, c) + offset, sum);
        }
    }
}

#endif
