#include "tensorrt/reference.h"

#include <miniz.h>

#include <cstring>
#include <memory>
#include <string_view>

#include "errors.h"

namespace twostroke::tensorrt {
namespace {

// A zip of .npy files, as numpy writes it.
class Archive {
 public:
  explicit Archive(const File& file) : file_(file), content_(file.read()) {
    if (!mz_zip_reader_init_mem(&zip_, content_.data(), content_.size(), 0)) refuse();
  }
  Archive(const Archive&) = delete;
  ~Archive() { mz_zip_reader_end(&zip_); }

  // Its values in row order, whatever its shape. `type` is numpy's name for T.
  template <class T>
  std::vector<T> read(const std::string& name, std::string_view type) {
    size_t size = 0;
    void* const extracted = mz_zip_reader_extract_file_to_heap(&zip_, (name + ".npy").c_str(), &size, 0);
    if (!extracted) refuse();
    const std::unique_ptr<void, decltype(&mz_free)> owner(extracted, mz_free);

    // Ten bytes of magic, version and length, and then a line that describes the array.
    const std::string_view npy(static_cast<const char*>(extracted), size);
    const size_t header_end = npy.find('\n', 10);
    const std::string description = join("{'descr': '", type, "', 'fortran_order': False,");
    if (header_end == npy.npos || !npy.substr(10).starts_with(description)) file_.refuse(name + " has another type");
    const std::string_view data = npy.substr(header_end + 1);
    if (data.empty() || data.size() % sizeof(T)) file_.refuse(name + " has another size");
    std::vector<T> values(data.size() / sizeof(T));
    std::memcpy(values.data(), data.data(), data.size());
    return values;
  }

 private:
  [[noreturn]] void refuse() { file_.refuse(mz_zip_get_error_string(mz_zip_get_last_error(&zip_))); }

  const File& file_;
  const std::string content_;
  mz_zip_archive zip_{};
};

}  // namespace

std::vector<Case> read_reference(const File& file, int vocab_size) {
  Archive archive(file);
  std::vector<Case> cases;
  const int64_t count = archive.read<int64_t>("cases", "<i8").front();
  for (int64_t index = 0; index < count; ++index) {
    Case read{.token_ids = archive.read<int32_t>(join("token_ids.", index), "<i4"),
              .position_ids = archive.read<int32_t>(join("position_ids.", index), "<i4"),
              .logit_indices = archive.read<int32_t>(join("logit_indices.", index), "<i4"),
              .logits = archive.read<float>(join("logits.", index), "<f4")};
    const bool has_every_position = read.position_ids.size() == read.token_ids.size();
    const bool has_every_row = read.logits.size() == read.logit_indices.size() * vocab_size;
    if (!has_every_position || !has_every_row) file.refuse("its arrays' sizes do not fit together");
    cases.push_back(std::move(read));
  }
  return cases;
}

}  // namespace twostroke::tensorrt
