// Runs a generated Graph at each element. A Graph has ARRAYS and SCALAR_WORDS, `fetch`, which loads one
// element's Inputs, and `apply`, which computes from them and stores. So an output may be an input.
#pragma once
#include <real.cuh>
#include <walk.cuh>

// Words: scalars, addresses, a walk. A thread loads BATCH elements before it stores any, since the compiler
// may not move a load past a store, and one load at a time would leave the memory bus partly idle.
template <class Graph, bool LINEAR, int BATCH> DEVICE void elementwise(Words words) {
    constexpr int N = Graph::ARRAYS;
    Cursor<N> origin = cursor_from<N>(words + Graph::SCALAR_WORDS);
    Walk<N, LINEAR> walk{words + Graph::SCALAR_WORDS + N};
    int64 count = walk.count(), step = int64(gridDim.x) * BLOCK * BATCH;
    for (int64 first = int64(blockIdx.x) * BLOCK * BATCH + threadIdx.x; first < count; first += step) {
        Cursor<N> cursors[BATCH];
        typename Graph::Inputs inputs[BATCH];
#pragma unroll
        for (int item = 0; item < BATCH; ++item) {
            if (first + item * BLOCK >= count) continue;
            cursors[item] = walk.moved(origin, first + item * BLOCK);
            inputs[item] = Graph::fetch(cursors[item]);
        }
#pragma unroll
        for (int item = 0; item < BATCH; ++item)
            if (first + item * BLOCK < count) Graph::apply(words, cursors[item], inputs[item]);
    }
}

// Words: start, step, the address, a walk.
template <class T, class Number> DEVICE void arange(Words words) {
    Number start = scalar<Number>(words), step = scalar<Number>(words + 1);
    for_each<1>(words + 2, [=](Cursor<1> out, int64 index) {
        store(out.at[0], cast<T>(Number(index) * step + start));
    });
}
