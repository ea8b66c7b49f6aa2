// Adds values to places that may repeat. The points are sorted by place, and the thread at the first point of a
// place adds them all, in order. So that a much repeated place does not hold it for long, a launch before it sums
// each chunk of sorted points that has only one place.
#pragma once
#include <reducers.cuh>
#include <walk.cuh>

constexpr int64 CHUNK = 1024;

// Words: whether this launch sums the chunks, the address of the places, that of the sorted points, their number,
// the stride from one chunk's sum to the next, the target's address with a walk over the places, the value's with a
// walk over the points, and then the arrays target, value, sums and sorted points. Along the sorted points, the
// first three stay where they are.
template <class T, class Value> DEVICE void index_add(Words words) {
    using Total = Wide<T>;
    auto places = reinterpret_cast<const int64*>(words[1]), points = reinterpret_cast<const int64*>(words[2]);
    int64 count = words[3];
    Walk<1> to_place{words + 6}, to_point{to_place.end() + 1};

    for_each<4>(to_point.end(), [=](Cursor<4> cursor, int64) {
        int64 at = reinterpret_cast<const int64*>(cursor.at[3]) - points, place = places[points[at]];
        auto belongs = [=](int64 other) { return other < count && places[points[other]] == place; };
        auto sum_at = [=](int64 first) { return cursor.at[2] + first / CHUNK * words[4]; };
        auto value = [=](int64 other) {
            return widen(cast<T>(load<Value>(to_point.moved({cursor.at[1]}, points[other]).at[0])));
        };

        if (words[0]) {
            if (!belongs(at + CHUNK - 1)) return;
            Total total = value(at);
            for (int64 next = 1; next < CHUNK; ++next) total = Sum<Total>::combine(total, value(at + next));
            store(sum_at(at), total);
        } else if (at == 0 || !belongs(at - 1)) {
            int64 target = to_place.moved({cursor.at[0]}, place).at[0];
            Total total = widen(load<T>(target));
            while (belongs(at)) {
                bool summed = at % CHUNK == 0 && belongs(at + CHUNK - 1);
                total = Sum<Total>::combine(total, summed ? load<Total>(sum_at(at)) : value(at));
                at += summed ? CHUNK : 1;
            }
            store(target, cast<T>(total));
        }
    });
}
