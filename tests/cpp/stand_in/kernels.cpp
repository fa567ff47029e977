// The kernels' library, to ship: it puts the host build's calls on the stand-in's stream.
#include <dlfcn.h>

#include <cstdlib>

#include "plugins/kernels/twostroke.h"
#include "stand_in.h"

using namespace stand_in;

namespace {

void* host_function(const char* name) {
  static void* const library = dlopen(std::getenv("STAND_IN_KERNELS"), RTLD_NOW | RTLD_LOCAL);
  expect(library, "STAND_IN_KERNELS names no library");
  return dlsym(library, name);
}

#define ON_HOST(function) reinterpret_cast<decltype(&function)>(host_function(#function))

// A plugin's call comes from work that is running, and so is over when this returns.
template <class Call>
int run_now(const char* name, int (*function)(const Call*, void*), const Call& call, void* stream) {
  count(name);
  int code = -1;
  submit(stream, [&] { code = function(&call, nullptr); });
  return code;
}

}  // namespace

const char* twostroke_error(int code) { return ON_HOST(twostroke_error)(code); }

size_t twostroke_attention_workspace(int32_t sequences, int32_t heads, int32_t head_size) {
  return ON_HOST(twostroke_attention_workspace)(sequences, heads, head_size);
}

size_t twostroke_experts_workspace(int32_t tokens, int32_t choices, int32_t inner, int32_t dtype) {
  return ON_HOST(twostroke_experts_workspace)(tokens, choices, inner, dtype);
}

size_t twostroke_sample_workspace(int32_t rows, int32_t vocab) {
  return ON_HOST(twostroke_sample_workspace)(rows, vocab);
}

int twostroke_attention(const TwostrokeAttention* given, void* stream) {
  TwostrokeAttention call = *given;
  if (has_fault("a scale 1% off")) call.scale *= 1.01f;
  if (has_fault("decoding forgets") && call.tokens == call.sequences) call.window = 8;
  return run_now("attention", ON_HOST(twostroke_attention), call, stream);
}

int twostroke_experts(const TwostrokeExperts* call, void* stream) {
  return run_now("experts", ON_HOST(twostroke_experts), *call, stream);
}

int twostroke_causal_conv(const TwostrokeCausalConv* call, void* stream) {
  return run_now("convolution", ON_HOST(twostroke_causal_conv), *call, stream);
}

int twostroke_gated_delta(const TwostrokeGatedDelta* call, void* stream) {
  return run_now("gated delta", ON_HOST(twostroke_gated_delta), *call, stream);
}

int twostroke_bias(const TwostrokeBias* given, void* stream) {
  if (has_fault("no bias")) return 0;
  submit(stream, [call = *given] {
    expect_on_device(call.logits, sizeof(float) * call.rows * call.vocab);
    expect_on_device(call.counts, sizeof(int32_t) * call.rows);
    expect_on_device(call.addends, sizeof(TwostrokeAddend) * call.rows * call.capacity);
    expect(!ON_HOST(twostroke_bias)(&call, nullptr), "the bias kernel refused its call");
  });
  return 0;
}

int twostroke_sample(const TwostrokeSample* given, void* stream) {
  submit(stream, [call = *given] {
    expect_on_device(call.logits, sizeof(float) * call.rows * call.vocab);
    expect_on_device(call.choices, sizeof(TwostrokeChoice) * call.rows);
    expect_on_device(call.tokens, sizeof(int32_t) * call.rows);
    expect_on_device(call.workspace, twostroke_sample_workspace(call.rows, call.vocab));
    TwostrokeChoice& first = const_cast<TwostrokeChoice&>(call.choices[0]);
    if (has_fault("another seed")) first.seed += 100;
    if (has_fault("no penalty")) first.seen_row = -1;
    if (has_fault("no ban")) first.banned[0] = -1;
    if (has_fault("NaN")) const_cast<float*>(call.logits)[1] = __builtin_nanf("");
    expect(!ON_HOST(twostroke_sample)(&call, nullptr), "the sampling kernel refused its call");
  });
  return 0;
}
