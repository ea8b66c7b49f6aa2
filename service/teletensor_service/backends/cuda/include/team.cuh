// The threads of a block, in teams that each work on one row: the elements that are combined into one result.
// `teams.py` picks the arrangement from the shape and axes alone, and that fixes the order of every sum.
#pragma once
#include <walk.cuh>

struct Team {
    static constexpr int WORDS = 2;
    // How many threads it has, which of them this is, and how far apart their thread indices are.
    int lanes, lane, spacing;
    // How many teams the block has, and which of them this is.
    int teams, number;

    // Words: the lanes, a power of two; whether neighbouring threads share a row, as they should where
    // neighbouring elements do.
    DEVICE explicit Team(Words words) : lanes(int(words[0])), teams(BLOCK / lanes) {
        int thread = threadIdx.x;
        spacing = words[1] ? 1 : teams;
        lane = words[1] ? thread % lanes : thread / teams;
        number = words[1] ? thread / lanes : thread % teams;
    }

    // How many blocks' worth of teams it takes to cover the rows.
    DEVICE int64 tiles(int64 rows) const { return (rows + teams - 1) / teams; }
    DEVICE int64 row(int64 tile) const { return tile * teams + number; }

    // Combine the lanes' states pairwise and give each lane the result. Every thread of the block must call it.
    template <class Reducer> DEVICE typename Reducer::State combined(typename Reducer::State state) const {
        __shared__ typename Reducer::State states[BLOCK];
        int thread = threadIdx.x;
        states[thread] = state;
        __syncthreads();
        for (int half = lanes / 2; half > 0; half /= 2) {
            if (lane < half) states[thread] = Reducer::combine(states[thread], states[thread + half * spacing]);
            __syncthreads();
        }
        state = states[thread - lane * spacing];
        __syncthreads();
        return state;
    }

    // Give each lane the states of the lanes before it, combined, and all of them in `total`. Every thread of
    // the block must call it.
    template <class Reducer, class State> DEVICE State before(State state, State& total) const {
        // A step reads one half and writes the other, which spares it a barrier.
        __shared__ State states[2][BLOCK];
        int thread = threadIdx.x, half = 0;
        states[half][thread] = state;
        __syncthreads();
        for (int distance = 1; distance < lanes; distance *= 2) {
            if (lane >= distance) state = Reducer::combine(states[half][thread - distance * spacing], state);
            half = 1 - half;
            states[half][thread] = state;
            __syncthreads();
        }
        total = states[half][thread + (lanes - 1 - lane) * spacing];
        state = lane == 0 ? Reducer::identity() : states[half][thread - spacing];
        __syncthreads();
        return state;
    }
};
