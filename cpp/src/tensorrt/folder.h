// A folder from `twostroke build -o`, whole and made for this bundle. Its index is store.py's `Index`.
#pragma once

#include <filesystem>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "bundle.h"
#include "files.h"

namespace twostroke::tensorrt {

// The most that the engines take.
struct Profiles {
  int max_batch;
  int max_length;
  int step_tokens;
  int max_tokens;   // in a step
  int table_width;  // pages
  int max_pages;    // with the filler page
};

// The tokens of one of the reference's sequences that one step feeds.
struct Span {
  int sequence;
  int start;
  int stop;
};

// How parity would check the engines. Its errors are shares of each row's scale.
struct CheckPlan {
  int max_batch;  // the reference's sequence i takes place i % max_batch
  std::vector<std::vector<Span>> steps;
  std::vector<std::vector<double>> tolerances;  // for each of the reference's sequences, one for each row of its logits
  double mask_tolerance;                        // a share of each logit, on top of that
  std::optional<double> mean_tolerance;
};

class Folder {
 public:
  Folder(const std::filesystem::path& path, const Bundle& bundle);

  const std::filesystem::path& path() const { return path_; }
  const std::string& digest() const { return digest_; }  // of the index, which has every other file's
  const Profiles& profiles() const { return profiles_; }
  const CheckPlan& check_plan() const { return check_plan_; }
  const std::list<File>& engines() const { return engines_; }  // prefill and decode, or one with a profile for each

  // Each raises unless the folder was built for it.
  void require_tensorrt(const std::string& version) const;
  void require_gpu(const std::string& name, int sm) const;

  struct KernelLibrary {
    std::filesystem::path path;
    std::string content;
  };
  KernelLibrary read_kernels(int sm, int driver_cuda) const;

 private:
  struct ShippedKernels {
    int sm;
    int cuda;  // the major version of the runtime in the library
    std::string sha256;
  };

  void read_index(const File& file, const Bundle& bundle);

  const std::filesystem::path path_;
  std::string digest_;
  std::string tensorrt_;
  std::optional<std::string> gpu_;  // it ends with its architecture
  Profiles profiles_;
  CheckPlan check_plan_;
  std::list<File> engines_;
  std::vector<ShippedKernels> kernels_;
};

}  // namespace twostroke::tensorrt
