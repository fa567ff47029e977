// The kernels' C interface. It needs no CUDA or TensorRT header.
//
// Pointers are device pointers, aligned to 16 bytes where they hold activations, weights or caches. A call checks its
// arguments, enqueues work on `stream` and returns 0, or a code for twostroke_error. It allocates nothing, never
// synchronises and reads no device memory on the host, so a CUDA graph can capture it.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define TWOSTROKE_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

enum { TWOSTROKE_FP32 = 0, TWOSTROKE_FP16 = 1, TWOSTROKE_BF16 = 2 };

// Attention for the new tokens of several sequences, packed end to end. paged_attention.onnxtxt is its definition.
// Without caches, each sequence attends to its own packed keys and values, and the two tables are not read.
// A page that lies wholly before the first new token's window is never read, and neither is its entry in the table.
typedef struct {
    const void* query;              // [tokens, heads, head_size]
    const void* key;                // [tokens, kv_heads, head_size]
    const void* value;              // [tokens, kv_heads, head_size]
    void* key_cache;                // [pages, page_size, kv_heads, head_size], or null; the new keys are written in
    void* value_cache;              // likewise
    const int32_t* query_offsets;   // [sequences + 1]; each sequence has at least one token
    const int32_t* cached_lengths;  // [sequences]
    const int32_t* page_table;      // [sequences, table_width]
    const void* sinks;              // [heads], or null: a score that joins each softmax as it is, and has no value
    void* output;                   // [tokens, heads, head_size]
    void* workspace;                // of twostroke_attention_workspace bytes, in any state
    int32_t dtype, tokens, sequences, heads, kv_heads, head_size, page_size, table_width;
    int32_t causal;
    int32_t window;  // how many keys a token sees, its own included, on each side unless causal; 0 for all
    float scale;
    float softcap;  // 0 for none
} TwostrokeAttention;

// Enough for any call with at most this many sequences. It needs no GPU.
TWOSTROKE_API size_t twostroke_attention_workspace(int32_t sequences, int32_t heads, int32_t head_size);
TWOSTROKE_API int twostroke_attention(const TwostrokeAttention* call, void* stream);

enum { TWOSTROKE_SWISH = 0, TWOSTROKE_GELU_TANH = 1, TWOSTROKE_RELU2 = 2 };

// A bank of experts: for each token, the output of each expert that it chose. experts.onnxtxt is its definition.
//
//   gate, up = gate_up x + gate_up_bias
//   output = down (activation(min(gate, limit)) * (clamp(up, -limit, limit) + beta)) + down_bias
//
// TWOSTROKE_RELU2 has no gate, so `gate_up` has only `inner` rows, and the second product takes max(up, 0) squared.
//
// Quantized weights are signed levels, in 32-bit words. Level j of a word starts at bit 16 (j % 2) + bits (j / 2), so
// that one shift finds two neighbours. A weight is its level times its block's scale, rounded to `dtype`.
typedef struct {
    const void* hidden;          // [tokens, width]
    const int32_t* chosen;       // [tokens, choices]; one that names no expert gets an output of NaN
    const void* gate_up;         // [experts, 2 * inner, width], the gate's rows first
    const void* down;            // [experts, width, inner]
    const void* gate_up_scales;  // [experts, 2 * inner, width / block], if quantized
    const void* down_scales;     // [experts, width, inner / block], likewise
    const void* gate_up_bias;    // [experts, 2 * inner], or null
    const void* down_bias;       // [experts, width], or null
    void* output;                // [tokens, choices, width]
    void* workspace;             // of twostroke_experts_workspace bytes, in any state
    int32_t dtype, tokens, choices, experts;
    int32_t width, inner;  // multiples of 8, and of the block
    int32_t bits;          // 4 or 8, or 0 for weights of `dtype`
    int32_t block;         // a power of two from 32 up, if quantized
    int32_t activation;
    float alpha;  // swish is x sigmoid(alpha x)
    float beta;
    float limit;  // 0 for none
} TwostrokeExperts;

// Enough for any call with at most this many tokens. It needs no GPU.
TWOSTROKE_API size_t twostroke_experts_workspace(int32_t tokens, int32_t choices, int32_t inner, int32_t dtype);
TWOSTROKE_API int twostroke_experts(const TwostrokeExperts* call, void* stream);

// The next two carry each sequence's state in a pool of slots. Sequence i starts from slot read_slots[i], or from zeros
// if cached_lengths[i] is 0, and leaves its final state in slot write_slots[i]. Several may read one slot, which none
// may write. If several write one slot, it ends up holding nothing of use.

// A depthwise causal convolution. causal_conv.onnxtxt is its definition.
typedef struct {
    const void* input;              // [tokens, channels]
    const void* weight;             // [channels, width]
    const void* bias;               // [channels]
    void* state;                    // [slots, channels, (width - 1) * dilation] raw inputs, oldest first
    const int32_t* query_offsets;   // [sequences + 1]; each sequence has at least one token
    const int32_t* cached_lengths;  // [sequences]
    const int32_t* read_slots;      // [sequences]
    const int32_t* write_slots;     // [sequences]
    void* output;                   // [tokens, channels]
    int32_t dtype, tokens, sequences, channels, width, dilation;
    int32_t silu;  // whether the output goes through x sigmoid(x)
} TwostrokeCausalConv;

TWOSTROKE_API int twostroke_causal_conv(const TwostrokeCausalConv* call, void* stream);

enum { TWOSTROKE_MAX_KEY_SIZE = 256 };

// The gated delta rule, and without `delta`, Mamba's scan. gated_delta.onnxtxt is its definition.
//
//   S *= exp(decay)     u = beta (v - delta S k)     S += outer(u, k)     output = scale S q
typedef struct {
    const void* query;              // [tokens, key_heads, key_size]
    const void* key;                // [tokens, key_heads, key_size]
    const void* value;              // [tokens, heads, value_size]
    const float* decay;             // [tokens, heads, decay_size]
    const float* beta;              // [tokens, heads]
    float* state;                   // [slots, heads, value_size, key_size]
    const int32_t* query_offsets;   // [sequences + 1]; each sequence has at least one token
    const int32_t* cached_lengths;  // [sequences]
    const int32_t* read_slots;      // [sequences]
    const int32_t* write_slots;     // [sequences]
    void* output;                   // [tokens, heads, value_size]
    int32_t dtype, tokens, sequences, key_heads, heads, key_size, value_size;
    int32_t decay_size;  // 1, or the key size
    int32_t normalize;   // whether queries and keys are first multiplied by rsqrt(sum(x^2) + 1e-6)
    int32_t delta;
    float scale;
} TwostrokeGatedDelta;

TWOSTROKE_API int twostroke_gated_delta(const TwostrokeGatedDelta* call, void* stream);

enum { TWOSTROKE_MAX_BANNED = 8, TWOSTROKE_NOT_FINITE = -1, TWOSTROKE_NO_TOKEN_LEFT = -2 };

// How to choose one row's token: the penalty, the bans, then temperature, top-k, top-p and min-p, as in transformers.
// The draw inverts the distribution function, in order of token id, at the top 53 bits of output number `counter`
// (from 0) of SplitMix64 started from `seed`.
typedef struct {
    uint64_t seed;
    int32_t counter;
    int32_t top_k;      // 0 for all
    float temperature;  // 0 for greedy: the lowest id among the best
    float top_p;
    float min_p;
    float repetition_penalty;
    int32_t seen_row;                      // its row of `seen`, or -1 for no penalty
    int32_t banned[TWOSTROKE_MAX_BANNED];  // -1 where unused
    int32_t padding;
} TwostrokeChoice;

typedef struct {
    const float* logits;             // [rows, vocab]; rows need not be aligned
    const TwostrokeChoice* choices;  // [rows]
    uint32_t* seen;                  // [any, (vocab + 31) / 32] bit t % 32 of word t / 32; the chosen token's is set
    int32_t* tokens;                 // [rows] the result, or one of the two codes above
    void* workspace;                 // of twostroke_sample_workspace bytes, in any state
    int32_t rows, vocab;
} TwostrokeSample;

TWOSTROKE_API size_t twostroke_sample_workspace(int32_t rows, int32_t vocab);
TWOSTROKE_API int twostroke_sample(const TwostrokeSample* call, void* stream);

typedef struct {
    int32_t token;
    float value;
} TwostrokeAddend;

// Adds to the logits in place, before sampling. No row may name a token twice.
typedef struct {
    float* logits;                   // [rows, vocab]
    const int32_t* counts;           // [rows] how many of each row's addends are used
    const TwostrokeAddend* addends;  // [rows, capacity]
    int32_t rows, vocab, capacity;
} TwostrokeBias;

TWOSTROKE_API int twostroke_bias(const TwostrokeBias* call, void* stream);

// Replaces a step's token ids with those that the step before it chose. A negative code becomes token 0.
typedef struct {
    int32_t* token_ids;      // [rows]
    const int32_t* chosen;   // as from twostroke_sample
    const int32_t* sources;  // [rows] an index into `chosen`, or -1 to leave the id as it is
    int32_t rows;
} TwostrokeFeedBack;

TWOSTROKE_API int twostroke_feed_back(const TwostrokeFeedBack* call, void* stream);

// Copies the leading tokens of pages, in every cache at once. No destination may be another copy's source.
typedef struct {
    void* const* caches;         // [cache_count]
    const int32_t* token_bytes;  // [cache_count] multiples of 16
    const int32_t* copies;       // [copy_count, 3] source page, destination page, tokens
    int32_t cache_count, copy_count, page_size;
} TwostrokeCopy;

TWOSTROKE_API int twostroke_copy_pages(const TwostrokeCopy* call, void* stream);

TWOSTROKE_API const char* twostroke_error(int code);

#ifdef __cplusplus
}
#endif
