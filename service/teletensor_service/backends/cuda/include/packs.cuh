// Neighbouring elements that one thread takes together, so that it moves up to 128 bits with one instruction.
// Each array decides for itself, at run time: a tail, a stride or an unaligned view goes element by element.
#pragma once
#include <walk.cuh>

template <class T, int WIDTH> struct alignas(WIDTH * sizeof(T)) Pack { T at[WIDTH]; };

// `count` elements of each of N arrays: where the first is, and the bytes from one to the next.
template <int N> struct Span {
    Cursor<N> first;
    Words strides;
    int count;

    template <class T, int WIDTH> DEVICE bool is_pack(int array) const {
        return WIDTH > 1 && count == WIDTH && strides[array] == sizeof(T) && first.at[array] % (WIDTH * sizeof(T)) == 0;
    }
};

// Up to WIDTH of the `left` elements that follow along the innermost axis of a walk.
template <int WIDTH, int N, bool LINEAR> DEVICE Span<N> span_of(Walk<N, LINEAR> walk, Cursor<N> first, int64 left) {
    return {first, walk.inner_strides(), left < WIDTH ? int(left) : WIDTH};
}

template <class T, int WIDTH, int N> DEVICE Pack<T, WIDTH> load_pack(const Span<N>& span, int array) {
    Pack<T, WIDTH> pack = {};
    if constexpr (is_same<T, bool>) {
        // Uploaded bytes may hold a true that is not 1.
        Pack<uint8, WIDTH> bytes = load_pack<uint8, WIDTH>(span, array);
#pragma unroll
        for (int item = 0; item < WIDTH; ++item) pack.at[item] = bytes.at[item] != 0;
    } else if (span.template is_pack<T, WIDTH>(array)) {
        pack = load<Pack<T, WIDTH>>(span.first.at[array]);
    } else {
#pragma unroll
        for (int item = 0; item < WIDTH; ++item)
            if (item < span.count) pack.at[item] = load<T>(span.first.at[array] + item * span.strides[array]);
    }
    return pack;
}

template <class T, int WIDTH, int N> DEVICE void store_pack(const Span<N>& span, int array, Pack<T, WIDTH> pack) {
    if (span.template is_pack<T, WIDTH>(array)) return store(span.first.at[array], pack);
#pragma unroll
    for (int item = 0; item < WIDTH; ++item)
        if (item < span.count) store(span.first.at[array] + item * span.strides[array], pack.at[item]);
}
