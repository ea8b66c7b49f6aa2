/* The formulas of backends/optimizers.py, step for step, on contiguous float32 parameters. */

typedef struct {
    const char *skip;
    float *param, *buffer;
    const float *grad;
    const double *lr;
    double momentum, weight_decay, nesterov;
} sgd_arguments;

INLINE void sgd_span(const sgd_arguments a, word first, word last, int has_buffer) {
    const float lr = *a.lr, momentum = a.momentum, weight_decay = a.weight_decay;
    const int decays = a.weight_decay != 0, nesterov = a.nesterov != 0;
#pragma omp simd
    for (word at = first; at < last; at++) {
        float weight = a.param[at], direction = a.grad[at];
        direction = decays ? direction + weight * weight_decay : direction;
        if (has_buffer) {
            float velocity = a.buffer[at] = a.buffer[at] * momentum + direction;
            direction = nesterov ? direction + velocity * momentum : velocity;
        }
        a.param[at] = weight - direction * lr;
    }
}

void sgd_step(const void *arguments, word first, word last) {
    const sgd_arguments *a = arguments;
    if (*a->skip) return;
    if (a->buffer) sgd_span(*a, first, last, 1);
    else sgd_span(*a, first, last, 0);
}

typedef struct {
    const char *skip;
    float *param, *exp_avg, *exp_avg_sq;
    double *step;
    const float *grad;
    const double *lr;
    double beta1, beta2, eps, l2, decay;
} adam_arguments;

void adam_step(const void *arguments, word first, word last) {
    const adam_arguments a = *(const adam_arguments *)arguments;
    if (*a.skip) return;
    const double count = *a.step + 1, root = sqrt(1 - pow(a.beta2, count));
    const float step_size = *a.lr * root / (1 - pow(a.beta1, count)), floor = root * a.eps;
    const float shrink = a.decay ? 1 - *a.lr * a.decay : 1, l2 = a.l2;
    const float rest1 = 1 - a.beta1, rest2 = 1 - a.beta2, beta2 = a.beta2;
    const int has_l2 = a.l2 != 0;
#pragma omp simd
    for (word at = first; at < last; at++) {
        float weight = a.param[at], gradient = a.grad[at];
        gradient = has_l2 ? gradient + weight * l2 : gradient;
        float mean = a.exp_avg[at] = (gradient - a.exp_avg[at]) * rest1 + a.exp_avg[at];
        float square = a.exp_avg_sq[at] = gradient * gradient * rest2 + a.exp_avg_sq[at] * beta2;
        a.param[at] = weight * shrink - mean / (sqrtf(square) + floor) * step_size;
    }
}

/* A call of its own, since every thread of the step reads the old count. */
void adam_count(const void *arguments, word first, word last) {
    const adam_arguments *a = arguments;
    if (!*a->skip) *a->step += 1;
}
