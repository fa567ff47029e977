// Opens a tensorrt bundle's shipped engines, checks them once on each kind of GPU, and serves them.
#include "backend.h"

#include <optional>

#include "errors.h"
#include "tensorrt/check.h"
#include "tensorrt/decoder.h"

namespace twostroke {
namespace tensorrt {
namespace {

Limits limits_within(const Profiles& profiles, const LoadOptions& options) {
  const Limits limits{.max_batch = options.max_batch.value_or(profiles.max_batch),
                      .max_length = options.max_length.value_or(profiles.max_length),
                      .step_tokens = profiles.step_tokens};
  if (limits.max_batch > profiles.max_batch || limits.max_length > profiles.max_length) {
    fail("these engines were built for max_batch=", profiles.max_batch, " and max_length=", profiles.max_length,
         ". Ask for no more, or build them again.");
  }
  return limits;
}

std::unique_ptr<Loaded> load_checked(const Device& device, const Bundle& bundle, const Folder& folder,
                                     const LoadOptions& options) {
  folder.require_gpu(device.name(), device.sm());
  const std::string tensorrt = tensorrt_version();
  folder.require_tensorrt(tensorrt);
  const Kernels kernels = load_kernels(folder.read_kernels(device.sm(), device.driver_cuda()));
  std::unique_ptr<Loaded> loaded(new Loaded{device, bundle.manifest(), folder.profiles(), kernels, options.warn,
                                            Engines(device, folder, kernels)});

  // The index has the digests of the engines, the kernels, and the bundle's weights, graphs and reference.
  const std::string fact = join("engines ", folder.digest(), " give torch's answers with ", tensorrt, " on ",
                                device.name(), ", sm_", device.sm(), ", in twostroke ", TWOSTROKE_VERSION);
  if (!is_remembered(fact)) {
    const File& reference = bundle.file("reference.npz");
    check_logits(*loaded, folder.check_plan(), read_reference(reference, bundle.manifest().vocab_size));
    check_token_choice(*loaded);
    reference.check_not_written();
    remember(fact);
  }
  return loaded;
}

class TensorRTBackend final : public Backend {
 public:
  TensorRTBackend(const Bundle& bundle, const Folder& folder, const LoadOptions& options, int gpu)
      : limits_(limits_within(folder.profiles(), options)), device_(gpu) {
    const Device::Active active(device_);
    loaded_ = load_checked(device_, bundle, folder, options);
  }

  ~TensorRTBackend() override {
    const Device::Active active(device_);
    decoder_.reset();
    loaded_.reset();
  }

  Limits limits() const override { return limits_; }

  int start(std::span<const int> lengths) override {
    return on_decoder([&] { return decoder_->start(lengths); });
  }

  Tokens run(std::span<const Chunk> chunks) override {
    return on_decoder([&] { return decoder_->run(chunks); });
  }

 private:
  // A failure costs the decoder, and the next group gets a new one.
  template <class Work>
  std::invoke_result_t<Work> on_decoder(const Work& work) {
    const Device::Active active(device_);
    if (!decoder_) decoder_.emplace(*loaded_, limits_.max_batch, limits_.max_batch);
    try {
      return work();
    } catch (...) {
      decoder_.reset();
      throw;
    }
  }

  const Limits limits_;
  const Device device_;
  std::unique_ptr<Loaded> loaded_;
  std::optional<Decoder> decoder_;
};

}  // namespace
}  // namespace tensorrt

std::unique_ptr<Backend> open_tensorrt(const Bundle& bundle, const LoadOptions& options, int gpu) {
  if (!options.engines) {
    fail("a tensorrt bundle needs its engines. Run `twostroke build ", bundle.path(),
         " -o DIR`, and pass --engines DIR.");
  }
  const tensorrt::Folder folder(*options.engines, bundle);
  return std::make_unique<tensorrt::TensorRTBackend>(bundle, folder, options, gpu);
}

}  // namespace twostroke
