// The causal convolution. A thread takes one channel of a run of tokens, which all belong to one sequence.
#include <launch.cuh>

#include "recurrent.cuh"

namespace twostroke {
namespace {

constexpr int kThreads = 128;
constexpr int kLongRun = 8;  // tokens. If every sequence has one token, so has a run.

// Runs are numbered so that each sequence has enough, with no sum over those before it. A few stay empty.
template <int Run>
__host__ __device__ int first_run(int sequence, int first_token) {
    return sequence + (first_token - sequence) / Run;
}

template <int Run>
__device__ int sequence_of(const TwostrokeCausalConv& call, int run) {
    int low = max(0, run - (call.tokens - call.sequences) / Run);
    int high = min(run, call.sequences - 1);
    while (low < high) {
        const int middle = high - (high - low) / 2;
        if (first_run<Run>(middle, call.query_offsets[middle]) <= run) {
            low = middle;
        } else {
            high = middle - 1;
        }
    }
    return low;
}

template <class T, int Run>
__global__ void __launch_bounds__(kThreads) causal_conv_kernel(const TwostrokeCausalConv call) {
    const int tiles = ceil_div(call.channels, kThreads);
    const int run = blockIdx.x / tiles;
    const int channel = blockIdx.x % tiles * kThreads + threadIdx.x;
    if (channel >= call.channels) return;
    const int sequence = sequence_of<Run>(call, run);
    const int start = call.query_offsets[sequence];
    const int length = call.query_offsets[sequence + 1] - start;
    const int first_rank = (run - first_run<Run>(sequence, start)) * Run;
    if (first_rank >= length) return;

    const int64_t channels = call.channels;
    const int history = (call.width - 1) * call.dilation;
    const bool has_state = call.cached_lengths[sequence] > 0;
    T* const pool = static_cast<T*>(call.state);
    const T* const past = pool + (call.read_slots[sequence] * channels + channel) * history;
    T* const present = pool + (call.write_slots[sequence] * channels + channel) * history;
    const T* const input = static_cast<const T*>(call.input) + start * channels + channel;
    const auto input_at = [&](int rank) {  // a negative rank is in the state
        const T* const source = rank >= 0 ? input + rank * channels : past + (history + rank);
        return rank >= 0 || has_state ? *source : T{};
    };

    const T* const weights = static_cast<const T*>(call.weight) + int64_t{channel} * call.width;
    const float bias = to_float(static_cast<const T*>(call.bias)[channel]);
    float sums[Run] = {};
    const auto add_taps = [&](auto read) {
#pragma unroll(Run == 1 ? 4 : 1)
        for (int tap = 0; tap < call.width; ++tap) {
            const float weight = to_float(weights[tap]);
            const int shift = tap * call.dilation - history;
#pragma unroll
            for (int i = 0; i < Run; ++i) sums[i] += weight * to_float(read(first_rank + i, shift));
        }
    };
    if (first_rank >= history && first_rank + Run <= length) {  // most of a prompt: it meets neither end
        add_taps([&](int rank, int shift) { return input[(rank + shift) * channels]; });
    } else {
        add_taps([&](int rank, int shift) { return input_at(min(rank, length - 1) + shift); });
    }

    T* const output = static_cast<T*>(call.output) + (start + first_rank) * channels + channel;
#pragma unroll
    for (int i = 0; i < Run; ++i) {
        const float sum = sums[i] + bias;
        const float result = call.silu ? __fdividef(sum, 1 + expf(-sum)) : sum;
        if (first_rank + i < length) output[i * channels] = from_float<T>(result);
    }
    if (first_rank > 0) return;
    for (int age = 0; age < history; ++age) present[age] = input_at(length - history + age);
}

template <class T, int Run>
int launch_runs(const TwostrokeCausalConv& call, void* stream) {
    const int64_t runs = first_run<Run>(call.sequences, call.tokens);
    return launch(causal_conv_kernel<T, Run>, {runs * ceil_div(call.channels, kThreads), kThreads, 0}, stream, call);
}

template <class T>
int convolve(const TwostrokeCausalConv& call, void* stream) {
    const void* const tensors[] = {call.input, call.weight, call.bias, call.output};
    for (const void* pointer : tensors) {
        if (!is_aligned(pointer, sizeof(T))) return kBadPointer;
    }
    if (call.width > 1 && !is_aligned(call.state, sizeof(T))) return kBadPointer;
    return call.tokens == call.sequences ? launch_runs<T, 1>(call, stream) : launch_runs<T, kLongRun>(call, stream);
}

}  // namespace
}  // namespace twostroke

int twostroke_causal_conv(const TwostrokeCausalConv* call, void* stream) {
    using namespace twostroke;
    if (!call) return kBadPointer;
    if (int error = check_batch(*call)) return error;
    if (call->channels < 1 || call->channels > kMostCount) return kBadShape;
    if (call->width < 1 || call->dilation < 1) return kBadConvolution;
    if (int64_t{call->width} * call->dilation > kMostCount) return kBadConvolution;
    if (call->dtype == TWOSTROKE_FP32) return convolve<float>(*call, stream);
    return call->dtype == TWOSTROKE_FP16 ? convolve<Fp16>(*call, stream) : convolve<Bf16>(*call, stream);
}
