// Registers the kernels as onnxruntime's custom operators. docs/cpu.md describes them.
#include "attention.h"
#include "chain.h"
#include "convolution.h"
#include "delta_rule.h"
#include "experts.h"
#include "linear.h"
#include "lookup.h"
#include "norm.h"
#include "routing.h"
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

  // Past the end of what onnxruntime reads.
  const char* op_type;
  Compute (*make)(const Node&);  // as a link of a chain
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

thread_local bool works_alone = false;  // see twostroke_work_alone
Threads no_helpers(1);

template <class Kernel>
struct Instance {
  const std::shared_ptr<Session> session;
  const Kernel kernel;

  explicit Instance(const Node& node) : session(node.session()), kernel(node) {}
  void compute(void* context) const { kernel.compute(Run{context, works_alone ? no_helpers : session->pool}); }
};

template <class Kernel>
const Operator* describe(const char* op_type) {
  static Operator op;
  op.make = [](const Node& node) -> Compute {
    return [kernel = std::make_shared<const Kernel>(node)](const Run& run) { kernel->compute(run); };
  };
  op.op_type = op_type;
  op.create = [](const Operator*, const void*, const void* info, void** kernel) {
    return status_of([&] { *kernel = new Instance<Kernel>(Node{info}); });
  };
  op.compute = [](void* kernel, void* context) {
    return status_of([&] { static_cast<const Instance<Kernel>*>(kernel)->compute(context); });
  };
  op.destroy = [](void* kernel) { delete static_cast<Instance<Kernel>*>(kernel); };
  return &op;
}

const auto& operators() {
  static const Operator* const all[] = {
      describe<Linear>("Linear"),
      describe<Experts>("Experts"),
      describe<Lookup>("Lookup"),
      describe<Attention>("Attention"),
      describe<Convolution>("Convolution"),
      describe<DeltaRule>("DeltaRule"),
      describe<Normalization>("Norm"),
      describe<Route>("Route"),
      describe<WeightedSum>("WeightedSum"),
      describe<Softplus>("Softplus"),
      describe<Chain>("Chain"),
  };
  return all;
}

struct ApiBase {
  void* const* (*get_api)(uint32_t version);
};

}  // namespace

Compute make_kernel(const std::string& op_type, const Node& node) {
  for (const Operator* op : operators())
    if (op->op_type == op_type) return op->make(node);
  throw std::runtime_error("a chain has an operator that the library lacks");
}

// From now on, the calling thread runs every kernel by itself. The session's other cores have batches of their own.
extern "C" __attribute__((visibility("default"))) void twostroke_work_alone() { works_alone = true; }

extern "C" __attribute__((visibility("default"))) void* RegisterCustomOps(void* options, const ApiBase* base) {
  [[maybe_unused]] static const auto api = ort::api = base->get_api(ort::VERSION);
  return status_of([&] {
    static void* const domain = [] {
      void* made;
      ort::check(ort::CreateCustomOpDomain, "twostroke.cpu", &made);
      for (const Operator* op : operators()) ort::check(ort::CustomOpDomain_Add, made, op);
      return made;
    }();
    ort::check(ort::AddCustomOpDomain, options, domain);
  });
}
