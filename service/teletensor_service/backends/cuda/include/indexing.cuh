// Gather and scatter. A point is one element of the broadcast index arrays, and its place is the offset that it
// selects, in the units of the strides that come with the axes.
#pragma once
#include <real.cuh>
#include <walk.cuh>

// An index that is out of range selects element 0: the engine reports it later, and nothing may fault first.
template <class Index> DEVICE int64 offset_along(Words axis, Index index) {
    int64 length = axis[0], position = op::is_negative(index) ? int64(index) + length : int64(index);
    return uint64(position) < uint64(length) ? position * axis[1] : 0;
}

// `axes` has a length and a stride for each index, and `addresses` says where each is.
template <class Index, class... Others> DEVICE int64 place_of(Words axes, const int64* addresses) {
    int64 offset = offset_along(axes, load<Index>(addresses[0]));
    if constexpr (sizeof...(Others) == 0) return offset;
    else return offset + place_of<Others...>(axes + 2, addresses + 1);
}

// Words: the indexed axes, then the arrays out, x and the indices.
template <class T, class... Indices> DEVICE void gather(Words words) {
    constexpr int COUNT = sizeof...(Indices);
    for_each<2 + COUNT>(words + 2 * COUNT, [=](Cursor<2 + COUNT> cursor, int64) {
        store(cursor.at[0], load<T>(cursor.at[1] + place_of<Indices...>(words, cursor.at + 2)));
    });
}

// Words: the indexed axes, then the arrays of places and the indices.
template <class... Indices> DEVICE void find_places(Words words) {
    constexpr int COUNT = sizeof...(Indices);
    for_each<1 + COUNT>(words + 2 * COUNT, [=](Cursor<1 + COUNT> cursor, int64) {
        store(cursor.at[0], place_of<Indices...>(words, cursor.at + 1));
    });
}

// A hash table, at most half full, of the last point that selects each place. A slot holds 0 or the address of
// a point's entry in the array of places, which gives both its key and, by its size, its order.
struct Claims {
    static constexpr int WORDS = 2;
    uint64* slots;
    int bits;

    DEVICE explicit Claims(Words words) : slots(reinterpret_cast<uint64*>(words[0])), bits(int(words[1])) {}
    DEVICE uint64 first_slot(int64 place) const { return uint64(place) * 0x9e3779b97f4a7c15ull >> (64 - bits); }
    DEVICE uint64 next_slot(uint64 slot) const { return (slot + 1) & ((1ull << bits) - 1); }

    DEVICE void enter(uint64 point) const {
        int64 place = load<int64>(point);
        for (uint64 slot = first_slot(place);; slot = next_slot(slot)) {
            uint64 holder = atomicCAS(slots + slot, 0ull, point);
            if (holder == 0) return;
            if (load<int64>(holder) != place) continue;
            atomicMax(slots + slot, point);
            return;
        }
    }

    DEVICE uint64 winner(int64 place) const {
        uint64 slot = first_slot(place);
        while (load<int64>(slots[slot]) != place) slot = next_slot(slot);
        return slots[slot];
    }
};

// Words: the claims, then the array of places.
DEVICE void claim_places(Words words) {
    Claims claims(words);
    for_each<1>(words + Claims::WORDS, [=](Cursor<1> point, int64) { claims.enter(point.at[0]); });
}

// Words: the claims, then the arrays target, value and places.
template <class T, class Value> DEVICE void scatter(Words words) {
    Claims claims(words);
    for_each<3>(words + Claims::WORDS, [=](Cursor<3> cursor, int64) {
        int64 place = load<int64>(cursor.at[2]);
        if (claims.winner(place) == uint64(cursor.at[2]))
            store(cursor.at[0] + place, cast<T>(load<Value>(cursor.at[1])));
    });
}
