/* Softmax and layer norm of contiguous rows. A row stays in cache between its passes, and `out` may be `x`. */

/* Sums move to double precision after this many elements, so long rows lose no digits. */
#define STRETCH 1024

typedef struct {
    float *out;
    const float *x;
    word length;
} softmax_arguments;

static float peak_of(const float *x, word length) {
    vec even = all(-INFINITY), odd = even;
    word at = 0;
    for (; at + 2 * LANES <= length; at += 2 * LANES)
        even = larger(load(x + at, LANES, 0), even), odd = larger(load(x + at + LANES, LANES, 0), odd);
    for (; at < length; at += LANES) even = larger(load(x + at, length - at, -INFINITY), even);
    return lane_max(larger(even, odd));
}

/* Stores exp(x - peak), and gives its sum. */
static double exponentials(float *out, const float *x, word length, float peak) {
    double total = 0;
    for (word start = 0; start < length; start += STRETCH) {
        vec sum = {0};
        for (word at = start, end = least(start + STRETCH, length); at < end; at += LANES) {
            vec value = exponential(load(x + at, end - at, -INFINITY) - peak);
            store(out + at, end - at, value);
            sum += value;
        }
        total += lane_sum(sum);
    }
    return total;
}

void softmax(const void *arguments, word first, word last) {
    const softmax_arguments a = *(const softmax_arguments *)arguments;
    for (word row = first; row < last; row++) {
        const float *x = a.x + row * a.length;
        float *out = a.out + row * a.length;
        float total = exponentials(out, x, a.length, peak_of(x, a.length));
        for (word at = 0; at < a.length; at += LANES)
            store(out + at, a.length - at, load(out + at, a.length - at, 0) / total);
    }
}

typedef struct {
    float *out;
    const float *x, *weight, *bias;
    word length, one_weight, one_bias;
    double eps;
} layer_norm_arguments;

typedef struct {
    double mean, mean_square;
} moments;

/* Of x - centre. */
INLINE moments moments_of(const float *x, word length, float centre) {
    double total = 0, total_squares = 0;
    for (word start = 0; start < length; start += STRETCH) {
        vec sum = {0}, squares = {0};
        for (word at = start, end = least(start + STRETCH, length); at < end; at += LANES) {
            vec value = load(x + at, end - at, centre) - centre;
            sum += value, squares += value * value;
        }
        total += lane_sum(sum), total_squares += lane_sum(squares);
    }
    return (moments){total / length, total_squares / length};
}

void layer_norm(const void *arguments, word first, word last) {
    const layer_norm_arguments a = *(const layer_norm_arguments *)arguments;
    for (word row = first; row < last; row++) {
        const float *x = a.x + row * a.length;
        float *out = a.out + row * a.length;
        /* The rounding of a large mean can exceed the row's spread, so `rest` is the part that `centre` misses. */
        float centre = moments_of(x, a.length, 0).mean;
        moments centred = moments_of(x, a.length, centre);
        /* Where `centre` misses by more than the spread, the variance below would cancel. */
        if (2 * centred.mean * centred.mean > centred.mean_square)
            centred = moments_of(x, a.length, centre += centred.mean);
        double variance = centred.mean_square - centred.mean * centred.mean;
        float rest = centred.mean, scale = 1 / sqrt((variance < 0 ? 0 : variance) + a.eps);
        for (word at = 0, left = a.length; left > 0; at += LANES, left -= LANES) {
            vec weight = a.one_weight ? all(*a.weight) : load(a.weight + at, left, 0);
            vec bias = a.one_bias ? all(*a.bias) : load(a.bias + at, left, 0);
            store(out + at, left, mul_add((load(x + at, left, 0) - centre - rest) * scale, weight, bias));
        }
    }
}
