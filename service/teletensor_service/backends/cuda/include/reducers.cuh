// A reducer turns each value into a State with `of`, combines States, and gets its result with `finish`.
#pragma once
#include <real.cuh>

template <class T> struct Sum {
    using State = T;
    static DEVICE State identity() { return T{}; }
    static DEVICE State of(T value, int64) { return value; }
    static DEVICE State combine(State a, State b) {
        if constexpr (is_complex<T>) return {a.re + b.re, a.im + b.im};
        else return op::add(a, b);
    }
    static DEVICE T finish(State total, int64) { return total; }
};

template <class T> struct Mean : Sum<T> {
    static DEVICE auto finish(T total, int64 count) {
        if constexpr (is_complex<T>) return complex128{total.re / double(count), total.im / double(count)};
        else return total / double(count);
    }
};

template <class T, bool = is_float<T>> struct Product {
    using State = T;
    static DEVICE State identity() { return T{1}; }
    static DEVICE State of(T value, int64) { return value; }
    static DEVICE State combine(State a, State b) {
        if constexpr (is_complex<T>) {
            // Multiplying by the identity would put a NaN beside an infinite part.
            if (a.re == 1 && a.im == 0) return b;
            if (b.re == 1 && b.im == 0) return a;
            return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
        } else {
            return op::multiply(a, b);
        }
    }
    static DEVICE T finish(State product, int64) { return product; }
};

// The exponent is kept apart, or one lane's overflow would meet another's zero and make 0 * 1 * ... * 200 a NaN.
template <class T> struct Product<T, true> {
    struct alignas(16) State { T fraction; int64 exponent; };
    static DEVICE State identity() { return {1, 0}; }
    static DEVICE State of(T value, int64) {
        int exponent = 0;
        if constexpr (is_same<T, float>) value = frexpf(value, &exponent);
        else value = frexp(value, &exponent);
        return {value, exponent};
    }
    static DEVICE State combine(State a, State b) {
        T fraction = a.fraction * b.fraction;
        bool small = op::abs(fraction) < T(0.5);
        return {small ? 2 * fraction : fraction, a.exponent + b.exponent - small};
    }
    static DEVICE T finish(State product, int64) {
        constexpr int64 BEYOND_ANY_FLOAT = 2000;
        int exponent = int(op::maximum(op::minimum(product.exponent, BEYOND_ANY_FLOAT), -BEYOND_ANY_FLOAT));
        if constexpr (is_same<T, float>) return ldexpf(product.fraction, exponent);
        else return ldexp(product.fraction, exponent);
    }
};

template <class T, bool GREATEST> struct Extreme {
    using State = T;
    static DEVICE State identity() { return GREATEST ? least<T>() : greatest<T>(); }
    static DEVICE State of(T value, int64) { return value; }
    static DEVICE State combine(State a, State b) { return GREATEST ? op::maximum(a, b) : op::minimum(a, b); }
    static DEVICE T finish(State best, int64) { return best; }
};

template <class T, bool GREATEST> struct Position {
    struct alignas(16) State { T value; int64 position; };
    static DEVICE State identity() { return {Extreme<T, GREATEST>::identity(), greatest<int64>()}; }
    static DEVICE State of(T value, int64 position) { return {value, position}; }
    static DEVICE bool beats(T a, T b) { return (GREATEST ? a > b : a < b) || (op::isnan(a) && !op::isnan(b)); }
    static DEVICE State combine(State a, State b) {
        if (beats(a.value, b.value)) return a;
        return beats(b.value, a.value) || b.position < a.position ? b : a;
    }
    static DEVICE int64 finish(State best, int64) { return best.position; }
};

template <class T> using Max = Extreme<T, true>;
template <class T> using Min = Extreme<T, false>;
template <class T> using ArgMax = Position<T, true>;
template <class T> using ArgMin = Position<T, false>;
