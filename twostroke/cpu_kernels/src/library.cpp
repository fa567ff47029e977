// Registers the kernels as onnxruntime's custom operators. docs/cpu.md describes them.
#include "attention.h"
#include "convolution.h"
#include "delta_rule.h"
#include "experts.h"
#include "linear.h"
#include "lookup.h"
#include "softplus.h"

namespace {

// onnxruntime's OrtCustomOp. Every operator takes any number of inputs of any type, and gives fp32 outputs.
struct Operator {
  static constexpr int VARIADIC = 2;
  using Self = const Operator*;

  uint32_t version = ort::VERSION;
  void* create_without_status = nullptr;
  const char* (*name)(Self) = [](Self self) { return self->op_type; };
  const char* (*provider)(Self) = [](Self) { return "CPUExecutionProvider"; };
  int (*input_type)(Self, size_t) = [](Self, size_t) -> int { return ANY; };
  size_t (*input_count)(Self) = [](Self) -> size_t { return 1; };
  int (*output_type)(Self, size_t) = [](Self, size_t) -> int { return FLOAT; };
  size_t (*output_count)(Self) = [](Self) -> size_t { return 1; };
  void* compute_without_status = nullptr;
  void (*destroy)(void*);
  int (*input_kind)(Self, size_t) = [](Self, size_t) { return VARIADIC; };
  int (*output_kind)(Self, size_t) = [](Self, size_t) { return VARIADIC; };
  int (*input_memory)(Self, size_t) = [](Self, size_t) { return 0; };
  int (*fewest_inputs)(Self) = [](Self) { return 1; };
  int (*inputs_are_alike)(Self) = [](Self) { return 0; };
  int (*fewest_outputs)(Self) = [](Self) { return 1; };
  int (*outputs_are_alike)(Self) = [](Self) { return 1; };
  void* (*create)(Self, const void*, const void*, void**);
  void* (*compute)(void*, void*);
  void* infer_shapes = nullptr;
  int (*first_opset)(Self) = [](Self) { return 1; };
  int (*last_opset)(Self) = [](Self) { return 1; };
  void* aliasing[4] = {};

  const char* op_type;  // past the end of what onnxruntime reads
};

// No exception may cross the C interface.
template <class Work>
void* status_of(const Work& work) noexcept {
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    return ort::call<void*>(ort::CreateStatus, 1, error.what());
  }
}

template <class Kernel>
const Operator* describe(const char* op_type) {
  static Operator op;
  op.op_type = op_type;
  op.create = [](const Operator*, const void*, const void* info, void** kernel) {
    return status_of([&] { *kernel = new Kernel(Node{info}); });
  };
  op.compute = [](void* kernel, void* context) {
    return status_of([&] { static_cast<const Kernel*>(kernel)->compute(Run{context}); });
  };
  op.destroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  return &op;
}

struct ApiBase {
  void* const* (*get_api)(uint32_t version);
};

}  // namespace

extern "C" __attribute__((visibility("default"))) void* RegisterCustomOps(void* options, const ApiBase* base) {
  [[maybe_unused]] static const auto api = ort::api = base->get_api(ort::VERSION);
  return status_of([&] {
    static void* const domain = [] {
      void* made;
      ort::check(ort::CreateCustomOpDomain, "twostroke.cpu", &made);
      ort::check(ort::CustomOpDomain_Add, made, describe<Linear>("Linear"));
      ort::check(ort::CustomOpDomain_Add, made, describe<Experts>("Experts"));
      ort::check(ort::CustomOpDomain_Add, made, describe<Lookup>("Lookup"));
      ort::check(ort::CustomOpDomain_Add, made, describe<Attention>("Attention"));
      ort::check(ort::CustomOpDomain_Add, made, describe<Convolution>("Convolution"));
      ort::check(ort::CustomOpDomain_Add, made, describe<DeltaRule>("DeltaRule"));
      ort::check(ort::CustomOpDomain_Add, made, describe<Softplus>("Softplus"));
      return made;
    }();
    ort::check(ort::AddCustomOpDomain, options, domain);
  });
}
