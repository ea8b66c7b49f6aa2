/* A few contiguous rows times a large matrix, as in decoding. The time goes to reading that matrix, so it is read once
   and in place, where BLAS would first pack it. An item is a column of the result. */

typedef struct {
    float *out;
    const float *x, *weight;
    /* `stride` leads to the weight's next row, or to its next column if those are contiguous. */
    word rows, inner, columns, stride;
} few_rows_arguments;

/* Four columns by `height` rows. Beyond the last column or row, that one is done again. */
INLINE void dots(const few_rows_arguments a, word top, word left, word last, const int height) {
    vec sums[4][4] = {0};
    const float *x[4], *weight[4];
    for (int i = 0; i < 4; i++) {
        x[i] = a.x + least(top + i, a.rows - 1) * a.inner;
        weight[i] = a.weight + least(left + i, last - 1) * a.stride;
    }
    for (word at = 0; at < a.inner; at += LANES)
#pragma GCC unroll 4
        for (int j = 0; j < 4; j++) {
            __builtin_prefetch(weight[j] + 4 * a.stride + at);
            vec factors = load(weight[j] + at, a.inner - at, 0);
#pragma GCC unroll 4
            for (int i = 0; i < height; i++)
                sums[i][j] = mul_add(load(x[i] + at, a.inner - at, 0), factors, sums[i][j]);
        }
#pragma GCC unroll 4
    for (int i = 0; i < height; i++)
#pragma GCC unroll 4
        for (int j = 0; j < 4; j++)
            a.out[least(top + i, a.rows - 1) * a.columns + least(left + j, last - 1)] = lane_sum(sums[i][j]);
}

void times_columns(const void *arguments, word first, word last) {
    const few_rows_arguments a = *(const few_rows_arguments *)arguments;
    for (word left = first; left < last; left += 4)
        for (word top = 0; top < a.rows; top += 4) {
            if (top + 1 == a.rows) dots(a, top, left, last, 1);
            else dots(a, top, left, last, 4);
        }
}

/* Adds `depth` rows of the weight, from `start` on, to each row of the result. */
INLINE void add_multiples(const few_rows_arguments a, word start, word first, word last, const int depth) {
    for (word at = first; at < last; at += LANES) {
        vec factors[8];
#pragma GCC unroll 8
        for (int k = 0; k < depth; k++) {
            __builtin_prefetch(a.weight + (start + k + depth) * a.stride + at);
            factors[k] = load(a.weight + (start + k) * a.stride + at, last - at, 0);
        }
        for (word row = 0; row < a.rows; row++) {
            float *out = a.out + row * a.columns + at;
            vec sum = {0};
#pragma GCC unroll 8
            for (int k = 0; k < depth; k++) sum = mul_add(all(a.x[row * a.inner + start + k]), factors[k], sum);
            store(out, last - at, load(out, last - at, 0) + sum);
        }
    }
}

void times_rows(const void *arguments, word first, word last) {
    const few_rows_arguments a = *(const few_rows_arguments *)arguments;
    for (word row = 0; row < a.rows; row++) memset(a.out + row * a.columns + first, 0, (last - first) * sizeof(float));
    word start = 0;
    for (; start + 8 <= a.inner; start += 8) add_multiples(a, start, first, last, 8);
    for (; start < a.inner; start++) add_multiples(a, start, first, last, 1);
}
