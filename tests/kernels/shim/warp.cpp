// The warp-wide instructions, with the index formulas of the PTX ISA manual's sections "Matrix Fragments for
// mma.m16n8k16 with floating point type" and "Warp-level matrix load instruction: ldmatrix".
#include <array>

#include "fibers.h"

namespace shim {
namespace {

template <class Lane>
void execute(Lane& lane) {
    in_lockstep([](void* const* operands) { Lane::run(reinterpret_cast<Lane* const*>(operands)); }, &lane);
}

// Elements are numbered from the low half of the first register.
uint32_t element(const uint32_t* registers, int i) { return registers[i / 2] >> i % 2 * 16 & 0xffff; }

float widen(uint32_t bits, bool is_bf16) {
    static const auto halves = [] {
        std::array<float, 1 << 16> all;
        for (size_t i = 0; i < all.size(); ++i) all[i] = std::bit_cast<_Float16>(uint16_t(i));
        return all;
    }();
    return is_bf16 ? __uint_as_float(bits << 16) : halves[bits];
}

struct Shuffle {
    uint64_t value;
    int source;
    uint64_t result;

    static void run(Shuffle* const* lanes) {
        for (int lane = 0; lane < 32; ++lane) lanes[lane]->result = lanes[lanes[lane]->source % 32]->value;
    }
};

struct Vote {
    bool value;

    static void run(Vote* const* lanes) {
        bool any = false;
        for (int lane = 0; lane < 32; ++lane) any |= lanes[lane]->value;
        for (int lane = 0; lane < 32; ++lane) lanes[lane]->value = any;
    }
};

struct Sum {
    int value;

    static void run(Sum* const* lanes) {
        int sum = 0;
        for (int lane = 0; lane < 32; ++lane) sum += lanes[lane]->value;
        for (int lane = 0; lane < 32; ++lane) lanes[lane]->value = sum;
    }
};

// Lanes 8m to 8m + 7 give the rows of matrix m. Four lanes in a row then receive one row of it, in register m, or
// with .trans one column.
struct LoadMatrices {
    uint32_t row[4];
    uint32_t* out;
    bool transposed;

    static void run(LoadMatrices* const* lanes) {
        for (int lane = 0; lane < 32; ++lane) {
            for (int matrix = 0; matrix < 4; ++matrix) {
                const auto at = [&](int row, int column) {
                    if (lanes[lane]->transposed) std::swap(row, column);
                    return element(lanes[8 * matrix + row]->row, column);
                };
                lanes[lane]->out[matrix] = at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
            }
        }
    }
};

struct Mma {
    float* c;
    const uint32_t* a;
    uint32_t b[2];
    bool is_bf16;

    static void run(Mma* const* lanes) {
        float a[16][16], b[16][8], product[16][8] = {};
        for (int lane = 0; lane < 32; ++lane) {
            const Mma& own = *lanes[lane];
            const int group = lane >> 2, in_group = lane % 4;
            for (int i = 0; i < 8; ++i) {
                const int row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
                a[row][in_group * 2 + (i & 1) + (i < 4 ? 0 : 8)] = widen(element(own.a, i), own.is_bf16);
            }
            for (int i = 0; i < 4; ++i) {
                b[in_group * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = widen(element(own.b, i), own.is_bf16);
            }
        }
        for (int row = 0; row < 16; ++row) {
            for (int k = 0; k < 16; ++k) {
                for (int column = 0; column < 8; ++column) product[row][column] += a[row][k] * b[k][column];
            }
        }
        for (int lane = 0; lane < 32; ++lane) {
            const int group = lane >> 2, in_group = lane % 4;
            for (int i = 0; i < 4; ++i) lanes[lane]->c[i] += product[i < 2 ? group : group + 8][in_group * 2 + (i & 1)];
        }
    }
};

}  // namespace

uint64_t shuffle(unsigned mask, uint64_t value, int source_lane) {
    if (mask != 0xffffffffu) fail("only whole warps shuffle here");
    Shuffle lane{value, source_lane, 0};
    execute(lane);
    return lane.result;
}

bool any(unsigned mask, bool value) {
    if (mask != 0xffffffffu) fail("only whole warps vote here");
    Vote lane{value};
    execute(lane);
    return lane.value;
}

int sum(unsigned mask, int value) {
    if (mask != 0xffffffffu) fail("only whole warps sum here");
    Sum lane{value};
    execute(lane);
    return lane.value;
}

void load_matrices(uint32_t* out, uint4 row, bool transposed) {
    LoadMatrices lane{{row.x, row.y, row.z, row.w}, out, transposed};
    execute(lane);
}

void mma(float* c, const uint32_t* a, uint32_t b0, uint32_t b1, bool is_bf16) {
    Mma lane{c, a, {b0, b1}, is_bf16};
    execute(lane);
}

}  // namespace shim
