// A block's searches by cumulative mass, which stand in for sorting. Masses are integers, so that no result depends on
// the order in which threads add them. Every thread of the block makes each call, and gets the same answer.
#pragma once

#include <ptx.cuh>

namespace twostroke {

using Mass = unsigned long long;

constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;

struct Found {
    uint32_t at;
    Mass left;  // of the budget, after all that comes before `at`
};

// Lives in shared memory.
struct Selector {
    Mass warp_sums[kWarp];
    Found found;
    uint32_t low[kBins], high[kBins];  // the halves of a histogram: shared memory has no native 64-bit atomic add

    // The sum over the threads before this one, and over all. A barrier must come between one scan and the next.
    __device__ __forceinline__ Mass scan(Mass own, Mass& total) {
        const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
        const Mass within = scan_warp(own);
        if (lane == kWarp - 1) warp_sums[warp] = within;
        __syncthreads();
        const Mass sum = lane < int(blockDim.x / kWarp) ? warp_sums[lane] : 0, through = scan_warp(sum);
        total = __shfl_sync(kAllLanes, through, kWarp - 1);
        return __shfl_sync(kAllLanes, through - sum, warp) + within - own;
    }

    // The first index at which the running sum of mass(index) exceeds budget(total), which must be under the total.
    template <class MassAt, class Budget>
    __device__ __forceinline__ Found search(int count, MassAt mass, Budget budget_of) {
        const int each = ceil_div(count, blockDim.x), first = threadIdx.x * each, end = min(first + each, count);
        Mass own = 0, total;
#pragma unroll 1
        for (int at = first; at < end; ++at) own += mass(at);
        const Mass before = scan(own, total), budget = budget_of(total);
        if (before <= budget && budget - before < own) {
            Found here{uint32_t(first), budget - before};
#pragma unroll 1
            for (Mass next; (next = mass(here.at)) <= here.left; ++here.at) here.left -= next;
            found = here;
        }
        __syncthreads();
        return found;
    }

    // The lowest key at which the mass of all keys up to it exceeds the budget, by radix selection. The answer must be
    // at least `floor`. `for_items(add, lowest)` calls add(key, mass) for this thread's share of the items, and may
    // leave out keys under `lowest`.
    template <class ForItems>
    __device__ __forceinline__ Found select(Mass budget, uint32_t floor, ForItems for_items) {
        Found result{0, budget};
#pragma unroll 1
        for (int known = 0; known < 32; known += kDigitBits) {
            const int shift = max(0, 32 - known - kDigitBits);
            const uint32_t prefix = ~(0xffffffffu >> known), least = known ? 0 : floor >> shift;
            for (int bin = threadIdx.x; bin < kBins; bin += blockDim.x) low[bin] = high[bin] = 0;
            __syncthreads();
            // Most of a vocabulary lies under the floor and in a few bins, where atomic adds would queue.
            Mass beneath = 0;
            const auto count = [&](uint32_t key, Mass mass) {
                if ((key & prefix) != result.at) return;
                const uint32_t digit = (key & ~prefix) >> shift;
                if (digit < least) {
                    beneath += mass;
                } else {
                    add(digit, mass);
                }
            };
            for_items(count, result.at);
            beneath = scan_warp(beneath);
            if (threadIdx.x % kWarp == kWarp - 1) add(0, beneath);
            __syncthreads();
            const Found bin = search(
                kBins, [&](int at) { return Mass{high[at]} << 32 | low[at]; }, [&](Mass) { return result.left; });
            result = {result.at | bin.at << shift, bin.left};
        }
        return result;
    }

    __device__ static __forceinline__ Mass scan_warp(Mass sum) {
#pragma unroll
        for (int step = 1; step < kWarp; step *= 2) {
            const Mass other = __shfl_up_sync(kAllLanes, sum, step);
            if (int(threadIdx.x % kWarp) >= step) sum += other;
        }
        return sum;
    }

    __device__ __forceinline__ void add(uint32_t bin, Mass mass) {
        const uint32_t lower = uint32_t(mass);
        uint32_t upper = uint32_t(mass >> 32);
        if (lower) upper += uint32_t(atomicAdd(&low[bin], lower) + lower) < lower;
        if (upper) atomicAdd(&high[bin], upper);
    }
};

}  // namespace twostroke
