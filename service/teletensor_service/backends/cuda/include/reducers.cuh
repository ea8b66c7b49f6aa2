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
