// How a kernel reads its parameters, which are 64-bit words, and finds elements. `walk.py` writes them.
#pragma once
#include <dtypes.cuh>

using Words = const int64*;

template <int COUNT> struct Parameters { int64 words[COUNT]; };

template <class T> DEVICE T scalar(Words words) {
    if constexpr (is_same<T, complex128>) return {from_bits<double>(words[0]), from_bits<double>(words[1])};
    else if constexpr (is_same<T, bool>) return words[0] != 0;
    else return from_bits<T>(words[0]);
}

// The address of one element in each of N arrays.
template <int N> struct Cursor { int64 at[N]; };

template <int N> DEVICE Cursor<N> cursor_from(Words words) {
    Cursor<N> cursor;
#pragma unroll
    for (int array = 0; array < N; ++array) cursor.at[array] = words[array];
    return cursor;
}

// Some axes of N arrays: the element count, the rank (at least 1), and then for each axis, innermost first,
// its length and N byte strides. LINEAR promises rank 1, which leaves a multiplication and no loop.
template <int N, bool LINEAR = false> struct Walk {
    Words words;

    DEVICE int64 count() const { return words[0]; }
    DEVICE int rank() const { return LINEAR ? 1 : int(words[1]); }
    DEVICE Words end() const { return words + 2 + rank() * (N + 1); }

    DEVICE Cursor<N> moved(Cursor<N> cursor, uint64 index) const {
        Words axis = words + 2;
        for (int left = rank(); left > 1; --left, axis += N + 1) {
            uint64 length = axis[0], outer = index / length;
            step(cursor, axis, index - outer * length);
            index = outer;
        }
        step(cursor, axis, index);
        return cursor;
    }

    static DEVICE void step(Cursor<N>& cursor, Words axis, int64 steps) {
#pragma unroll
        for (int array = 0; array < N; ++array) cursor.at[array] += steps * axis[1 + array];
    }
};

// Call `visit(cursor, index)` once for each element. The words are N addresses and a walk.
template <int N, class Visit> DEVICE void for_each(Words words, Visit visit) {
    Walk<N> walk{words + N};
    int64 threads = int64(gridDim.x) * BLOCK;
    for (int64 index = int64(blockIdx.x) * BLOCK + threadIdx.x; index < walk.count(); index += threads)
        visit(walk.moved(cursor_from<N>(words), index), index);
}
