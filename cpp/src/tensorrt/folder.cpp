#include "tensorrt/folder.h"

#include <algorithm>

#include "errors.h"
#include "json.h"

namespace twostroke::tensorrt {
namespace {

constexpr char COPY_AGAIN[] = "Copy the whole folder again, or build it again.";
constexpr char CHANGED[] = "it is truncated or changed";

int count(const File& file, const Json& fields, const char* name) {
  const int value = fields.at(name);
  if (value < 1) file.refuse(join("its ", name, " is ", value));
  return value;
}

CheckPlan read_check_plan(const File& file, const Json& fields) {
  CheckPlan plan{.max_batch = count(file, fields, "max_batch"),
                 .steps = {},
                 .tolerances = fields.at("tolerances"),
                 .mask_tolerance = fields.at("mask_tolerance"),
                 .mean_tolerance = nullable<double>(fields, "mean_tolerance")};
  for (const Json& step : fields.at("steps")) {
    std::vector<Span>& spans = plan.steps.emplace_back();
    for (const Json& span : step) spans.push_back({span.at(0), span.at(1), span.at(2)});
  }
  return plan;
}

}  // namespace

Folder::Folder(const std::filesystem::path& path, const Bundle& bundle) : path_(path) {
  const File index(path / "engines.json", "Give a folder from `twostroke build -o`, for this tensorrt bundle.");
  try {
    read_index(index, bundle);
  } catch (const Json::exception& error) {
    index.refuse(summary(error));
  }
  digest_ = sha256(index.read());
  index.check_not_written();
}

void Folder::read_index(const File& file, const Bundle& bundle) {
  const Json index = read_json(file);
  const Json& spec = index.at("spec");
  const Json derived = index.value("for_cpp", Json());
  if (derived.is_null()) file.refuse("it is not from this release's `build -o` of a decoder");
  if (derived.at("kernels_header") != TWOSTROKE_KERNELS_HEADER_SHA256) {
    fail("the engines in ", path_, " were built for another twostroke release. Build them again.");
  }
  for (const auto& [name, digest] : derived.at("bundle_files").items()) {
    if (!bundle.has(name) || !bundle.file(name).has_sha256(digest.get<std::string>())) {
      fail("the engines in ", path_, " were built for another bundle. Build them again.");
    }
  }

  tensorrt_ = spec.at("tensorrt");
  gpu_ = nullable<std::string>(spec, "gpu");
  profiles_ = {.max_batch = count(file, spec, "max_batch"),
               .max_length = count(file, spec, "max_length"),
               .step_tokens = count(file, derived, "step_tokens"),
               .max_tokens = count(file, derived, "max_tokens"),
               .table_width = count(file, derived, "table_width"),
               .max_pages = count(file, derived, "max_pages")};
  check_plan_ = read_check_plan(file, derived.at("check"));
  for (const Json& each : index.at("kernels")) kernels_.push_back({each.at("sm"), each.at("cuda"), each.at("sha256")});

  const bool is_shared = spec.at("layout") == "shared";
  for (const char* name : is_shared ? std::vector{"shared.engine"} : std::vector{"prefill.engine", "decode.engine"}) {
    const File& engine = engines_.emplace_back(path_ / name, COPY_AGAIN);
    if (!engine.has_sha256(index.at("files").at(name).get<std::string>())) engine.refuse(CHANGED);
  }
}

void Folder::require_tensorrt(const std::string& version) const {
  const bool is_repackaged = tensorrt_.starts_with(version + ".");  // as in a wheel's .post1
  if (tensorrt_ != version && !is_repackaged) {
    fail("the engines in ", path_, " were built with ", tensorrt_, ", and this is ", version,
         ". Build them again with that one.");
  }
}

void Folder::require_gpu(const std::string& name, int sm) const {
  if (gpu_ && !gpu_->ends_with(join("sm_", sm))) {
    fail("the engines in ", path_, " are for ", *gpu_, ", not ", name, ", sm_", sm, ". Build them again.");
  }
}

Folder::KernelLibrary Folder::read_kernels(int sm, int driver_cuda) const {
  // A GPU runs the machine code of its own major version, up to its own minor one.
  const auto runs = [&](const ShippedKernels& each) { return each.sm / 10 == sm / 10 && each.sm <= sm; };
  const auto kernels = std::ranges::find_if(kernels_, runs);
  if (kernels == kernels_.end()) {
    fail(path_, " holds no kernels for sm_", sm, ". Build the engines again, with --sm ", sm, ".");
  }
  const File file(path_ / join("kernels-sm", kernels->sm, ".so"), COPY_AGAIN);
  std::string content = file.read();
  if (sha256(content) != kernels->sha256) file.refuse(CHANGED);
  if (kernels->cuda > driver_cuda) {
    fail(file.path(), " is for CUDA ", kernels->cuda, ", and this machine's driver runs only CUDA ", driver_cuda,
         ". Update the driver, or build the engines again with a CUDA ", driver_cuda, " nvcc.");
  }
  return {file.path(), std::move(content)};
}

}  // namespace twostroke::tensorrt
