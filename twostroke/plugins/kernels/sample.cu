// Token choice. The first kernel spreads over the chip, to apply the penalty and the bans and to find the best score of
// each segment of the vocabulary. The second gives each row a block, which finds the top-k and top-p thresholds by
// selection, and then draws. Each pass reads only the segments whose best score shows that they can matter to it.
#include <math.h>

#include <launch.cuh>

#include "select.cuh"
#include "twostroke.h"

namespace twostroke {
namespace {

constexpr int kSegment = 4 * kWarp;  // tokens: 16 bytes for each lane of a warp
constexpr int kScoreWarps = 8;
constexpr int kScoreThreads = kScoreWarps * kWarp;
constexpr int kMostThreads = 1024;
// The best token's weight, 1, is a mass of 2^40, so that the largest vocabulary's total stays within 64 bits.
constexpr float kUnitMass = 0x1p40f;
constexpr int kMostVocab = 1 << 23;

// One row's part of the workspace.
struct Row {
    int segments;
    float* scores;  // [segments * kSegment] padded with -inf; in live segments they later become weights
    Mass* masses;   // [segments] what each has left after all filters
    float* maxima;  // [segments]
    int* live;      // [segments] those that can still hold a candidate

    __host__ __device__ static size_t bytes(int vocab) {
        constexpr unsigned kEach = kSegment * sizeof(float) + sizeof(Mass) + sizeof(float) + sizeof(int);
        return ceil_div(vocab, kSegment) * kEach;
    }

    __device__ __forceinline__ Row(const TwostrokeSample& call, unsigned row) {
        segments = ceil_div(call.vocab, kSegment);
        scores = reinterpret_cast<float*>(static_cast<char*>(call.workspace) + row * bytes(call.vocab));
        masses = reinterpret_cast<Mass*>(scores + segments * kSegment);
        maxima = reinterpret_cast<float*>(masses + segments);
        live = reinterpret_cast<int*>(maxima + segments);
    }

    // Lists the segments whose best score passes a test, and returns their count. Every thread must call it.
    template <class Passes>
    __device__ __forceinline__ int list_live(Selector& selector, Passes passes) const {
        Mass own = 0;
#pragma unroll 1
        for (int at = threadIdx.x; at < segments; at += blockDim.x) own += passes(maxima[at]);
        Mass count;
        int next = selector.scan(own, count);
#pragma unroll 1
        for (int at = threadIdx.x; at < segments; at += blockDim.x) {
            if (passes(maxima[at])) live[next++] = at;
        }
        __syncthreads();
        return count;
    }

    // Calls visit(first token, four scores) for this thread's share of the live segments. A warp takes whole segments,
    // `Batch` at a time, since one block must keep many loads in flight. Each of 1,024 threads gets 64 registers, which
    // hold 3, or 2 where the visit computes much.
    template <int Batch = 3, class Visit>
    __device__ __forceinline__ void for_live(int count, Visit visit) const {
        const int warps = blockDim.x / kWarp;
#pragma unroll 1
        for (int base = threadIdx.x / kWarp; base < count; base += Batch * warps) {
            int tokens[Batch];
            float4 fours[Batch];
#pragma unroll
            for (int i = 0; i < Batch; ++i) {
                const int segment = live[base + i * warps < count ? base + i * warps : base];
                tokens[i] = segment * kSegment + threadIdx.x % kWarp * 4;
                fours[i] = *reinterpret_cast<const float4*>(scores + tokens[i]);
            }
#pragma unroll
            for (int i = 0; i < Batch; ++i) {
                if (base + i * warps < count) visit(tokens[i], fours[i]);
            }
        }
    }

    // Calls visit(token, score).
    template <class Visit>
    __device__ __forceinline__ void for_tokens(int count, Visit visit) const {
        for_live(count, [&](int token, float4 four) {
            visit(token, four.x);
            visit(token + 1, four.y);
            visit(token + 2, four.z);
            visit(token + 3, four.w);
        });
    }
};

struct Shared {
    float warp_maxima[kWarp];
    Selector selector;
};

__device__ __forceinline__ float warp_max(float value) {
#pragma unroll
    for (int step = 1; step < kWarp; step *= 2) value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, step));
    return value;
}

__device__ __forceinline__ uint32_t* seen_word(const TwostrokeSample& call, int seen_row, int token) {
    return call.seen + int64_t{seen_row} * ceil_div(call.vocab, 32) + token / 32;
}

__global__ void __launch_bounds__(kScoreThreads) score_kernel(const TwostrokeSample call) {
    const int blocks_each = ceil_div(call.vocab, kScoreWarps * kSegment), index = blockIdx.x / blocks_each;
    const int segment = blockIdx.x % blocks_each * kScoreWarps + threadIdx.x / kWarp;
    const Row row(call, index);
    if (segment >= row.segments) return;
    const TwostrokeChoice choice = call.choices[index];
    const int first = segment * kSegment + threadIdx.x % kWarp;

    float scores[kSegment / kWarp], best = -INFINITY;
#pragma unroll
    for (int i = 0; i < kSegment / kWarp; ++i) {
        const int token = first + i * kWarp;
        scores[i] = token < call.vocab ? call.logits[int64_t{index} * call.vocab + token] : -INFINITY;
    }
#pragma unroll
    for (int i = 0; i < kSegment / kWarp; ++i) {
        const int token = first + i * kWarp;
        float score = scores[i];
        if (choice.seen_row >= 0 && token < call.vocab && *seen_word(call, choice.seen_row, token) >> token % 32 & 1) {
            score = score < 0 ? score * choice.repetition_penalty : score / choice.repetition_penalty;
        }
#pragma unroll
        for (int ban = 0; ban < TWOSTROKE_MAX_BANNED; ++ban) {
            if (token == choice.banned[ban]) score = -INFINITY;
        }
        row.scores[token] = score;
        best = fmaxf(best, score == score ? score : INFINITY);  // fmaxf alone would hide a NaN
    }
    best = warp_max(best);
    if (threadIdx.x % kWarp == 0) row.maxima[segment] = best;
}

// Between a float's bits and a key that rises as the float falls, in either direction.
__device__ __forceinline__ uint32_t flip(uint32_t bits) { return bits >> 31 ? bits : bits ^ 0x7fffffffu; }

__device__ __forceinline__ Mass mass_of(float weight) { return Mass(weight * kUnitMass); }

// The top 53 bits of SplitMix64's output number `counter`, as a fraction of 2^64.
__device__ __forceinline__ uint64_t uniform(uint64_t seed, int counter) {
    uint64_t z = seed + (uint64_t(counter) + 1) * 0x9e3779b97f4a7c15ull;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
    z = (z ^ z >> 27) * 0x94d049bb133111ebull;
    return (z ^ z >> 31) >> 11 << 11;
}

// The k-th best of the scores that `for_scores(visit)` visits.
template <class ForScores>
__device__ __forceinline__ float kth_best(Selector& selector, int k, ForScores for_scores) {
    const Found found = selector.select(k - 1, 0, [&](auto add, uint32_t) {
        for_scores([&](float score) { add(flip(__float_as_uint(score)), 1); });
    });
    return __uint_as_float(flip(found.at));
}

__device__ __forceinline__ int choose_greedily(Selector& selector, const Row& row, float best) {
    const auto first_best = [&](const float* scores, int count) {
        return selector.search(count, [&](int at) { return Mass{scores[at] == best}; }, [](Mass) { return 0; }).at;
    };
    const int first = first_best(row.maxima, row.segments) * kSegment;
    return first + first_best(row.scores + first, kSegment);
}

__device__ __forceinline__ int draw(Selector& selector, const Row& row, const TwostrokeChoice& choice, int vocab,
                                    float best) {
    const int top_k = choice.top_k > 0 && choice.top_k < vocab ? choice.top_k : 0;

    // The k-th best of the segments' maxima is a floor for the k-th best score.
    float least_score = -INFINITY;
    if (top_k && top_k < row.segments) {
        least_score = kth_best(selector, top_k, [&](auto visit) {
            for (int at = threadIdx.x; at < row.segments; at += blockDim.x) visit(row.maxima[at]);
        });
    }
    for (int at = threadIdx.x; at < row.segments; at += blockDim.x) row.masses[at] = 0;
    int live = row.list_live(selector, [&](float score) { return score >= least_score; });
    if (top_k) {
        least_score = kth_best(selector, top_k, [&](auto visit) {
            row.for_tokens(live, [&](int, float score) {
                if (score >= least_score) visit(score);
            });
        });
    }

    const float temperature = fmaxf(choice.temperature, 1e-30f);
    const auto weight_of = [&](float score) { return score >= least_score ? expf((score - best) / temperature) : 0; };

    // Leaves out the segments in which every token is lighter than `weight`, or than one unit. A segment never comes
    // back, since only the live ones get their weights. The margin is for expf, which may not rise steadily.
    float least_weight = 1 / kUnitMass;
    const auto skip_lighter = [&](float weight) {
        least_weight = fmaxf(least_weight, weight);
        if (live <= int(blockDim.x / kWarp)) return;  // a pass is one round as it is
        live = row.list_live(selector, [&](float score) { return weight_of(score) >= 0.999f * least_weight; });
    };
    // Top-p needs the total from before min-p.
    skip_lighter(choice.top_p < 1 ? 0 : fminf(choice.min_p, 1));

    // Top-p is sure to drop the tokens under `negligible`: together they come to half of what it would drop even if the
    // best token were all there is. So it needs only their sum.
    const float top_p = fmaxf(choice.top_p, 0);
    const float negligible = 0.5f * (1 - top_p) / float(live * kSegment);
    Mass own = 0;
    Mass own_negligible = 0;
    row.for_live<2>(live, [&](int token, float4 four) {
        const auto weigh = [&](float score) {
            const float weight = weight_of(score);
            own += mass_of(weight);
            own_negligible += weight < negligible ? mass_of(weight) : 0;
            return weight;
        };
        *reinterpret_cast<float4*>(row.scores + token) = {weigh(four.x), weigh(four.y), weigh(four.z), weigh(four.w)};
    });

    // Top-p keeps what is heavier than `lightest`, and what equals it from `first_tied` on.
    float lightest = 0;
    int first_tied = 0;
    if (choice.top_p < 1) {
        Mass total;
        selector.scan(own, total);
        __syncthreads();
        Mass dropped;
        selector.scan(own_negligible, dropped);
        const Mass share = Mass((1 - double(top_p)) * double(total));
        const Mass droppable = share < total ? share : total - 1;
        // All the weights under this one together are droppable. The half leaves room for rounding.
        const float floor = float(droppable) * (0.5f / kUnitMass) / float(live * kSegment);
        const Mass budget = droppable - dropped;
        const Found edge = selector.select(budget, __float_as_uint(floor), [&](auto add, uint32_t lowest) {
            skip_lighter(fmaxf(negligible, __uint_as_float(lowest)));
            row.for_tokens(live, [&](int, float weight) {
                if (weight >= negligible) add(__float_as_uint(weight), mass_of(weight));
            });
        });
        lightest = __uint_as_float(edge.at);
        if (edge.left >= mass_of(lightest)) {
            const auto for_tied = [&](auto add, uint32_t) {
                row.for_tokens(live, [&](int token, float weight) {
                    // Shifted, so that the first digit spreads them over bins.
                    if (weight == lightest) add(uint32_t(token) << 9, mass_of(lightest));
                });
            };
            first_tied = selector.select(edge.left, 0, for_tied).at >> 9;
        }
    }

    const float min_p = fminf(choice.min_p, 1);
    const auto kept = [&](int token, float weight) -> Mass {
        const bool in_top_p = weight > lightest || (weight == lightest && token >= first_tied);
        return in_top_p && weight >= min_p ? mass_of(weight) : 0;
    };
    row.for_live(live, [&](int token, float4 four) {
        const Mass sum = Selector::scan_warp(kept(token, four.x) + kept(token + 1, four.y) + kept(token + 2, four.z) +
                                             kept(token + 3, four.w));
        if (threadIdx.x % kWarp == kWarp - 1) row.masses[token / kSegment] = sum;
    });
    __syncthreads();
    const Found segment = selector.search(
        row.segments, [&](int at) { return row.masses[at]; },
        [&](Mass total) { return __umul64hi(uniform(choice.seed, choice.counter), total); });
    const int first = segment.at * kSegment;
    const Found token = selector.search(
        kSegment, [&](int at) { return kept(first + at, row.scores[first + at]); }, [&](Mass) { return segment.left; });
    return first + token.at;
}

__global__ void __launch_bounds__(kMostThreads) choose_kernel(const TwostrokeSample call) {
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
    const Row row(call, blockIdx.x);
    const TwostrokeChoice& choice = call.choices[blockIdx.x];

    float best = -INFINITY;
    for (int at = threadIdx.x; at < row.segments; at += blockDim.x) best = fmaxf(best, row.maxima[at]);
    best = warp_max(best);
    if (threadIdx.x % kWarp == 0) shared.warp_maxima[threadIdx.x / kWarp] = best;
    __syncthreads();
    best = warp_max(shared.warp_maxima[threadIdx.x % (blockDim.x / kWarp)]);

    int token;
    if (best == INFINITY) {
        token = TWOSTROKE_NOT_FINITE;
    } else if (best == -INFINITY) {
        token = TWOSTROKE_NO_TOKEN_LEFT;
    } else if (choice.temperature > 0) {
        token = draw(shared.selector, row, choice, call.vocab, best);
    } else {
        token = choose_greedily(shared.selector, row, best);
    }
    if (threadIdx.x > 0) return;
    call.tokens[blockIdx.x] = token;
    if (token >= 0 && choice.seen_row >= 0) atomicOr(seen_word(call, choice.seen_row, token), 1u << token % 32);
}

}  // namespace
}  // namespace twostroke

size_t twostroke_sample_workspace(int32_t rows, int32_t vocab) {
    using namespace twostroke;
    return rows < 1 || vocab < 1 || vocab > kMostVocab ? 0 : rows * Row::bytes(vocab);
}

int twostroke_sample(const TwostrokeSample* call, void* stream) {
    using namespace twostroke;
    if (!call) return kBadPointer;
    if (call->rows < 1 || call->vocab < 1 || call->vocab > kMostVocab) return kBadShape;
    if (!is_aligned(call->logits, 4) || !is_aligned(call->choices, 8)) return kBadPointer;
    if (!is_aligned(call->tokens, 4) || !is_aligned(call->workspace, 16)) return kBadPointer;
    const int segments = ceil_div(call->vocab, kSegment);
    const Grid spread{int64_t{call->rows} * ceil_div(segments, kScoreWarps), kScoreThreads, 0};
    if (int error = launch(score_kernel, spread, stream, *call)) return error;
    const int threads = segments < kMostThreads / kWarp ? segments * kWarp : kMostThreads;
    return launch(choose_kernel, {call->rows, threads, sizeof(Shared)}, stream, *call);
}
