// What the experts' kernels share on the host. A row is one choice of one token: row = token * choices + choice.
#pragma once

#include "twostroke.h"
#include "types.cuh"

namespace twostroke {

enum ExpertsError { kBadBank = -101, kBadLevels = -102, kBadActivation = -103 };

// The most rows in a tile, for each of the two product kernels.
constexpr int kNarrowRows = 8;
constexpr int kWideRows = 64;

// Rows that chose one expert: order[first] to order[first + count - 1]. A tile that is not needed has a count of 0.
struct alignas(16) ExpertTile {
    int expert, first, count;
};

// One of a bank's two products, for every tile.
struct ExpertProduct {
    const void* input;    // [rows / repeats, inputs]
    const void* weights;  // [experts, outputs, inputs]
    const void* scales;   // [experts, outputs, inputs >> block_shift]
    const void* bias;     // [experts, outputs], or null
    void* output;         // [rows, outputs], or half as wide if gated
    const ExpertTile* tiles;
    const int* order;
    int tile_count, inputs, outputs;
    int repeats;  // how many rows in a run have the same input
    int block_shift;
    bool gated;
    bool squared;  // whether each output is ReLU squared of its sum
    int activation;
    float alpha, beta, limit;
};

int multiply_narrow_tiles(const ExpertProduct& product, int dtype, int bits, void* stream);
int multiply_wide_tiles(const ExpertProduct& product, int dtype, int bits, void* stream);  // for the 16-bit types

}  // namespace twostroke
