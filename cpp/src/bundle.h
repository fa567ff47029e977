// A decoder's bundle, whole and unchanged since its export. docs/bundle.md describes the files.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "files.h"
#include "numbers.h"
#include "twostroke/twostroke.h"

namespace twostroke {

// What the graphs carry from one step to the next, such as one layer's cached keys.
struct StateTensor {
  std::string input;
  std::string output;
  bool is_paged = true;  // an entry for each token. Otherwise, one for each sequence.
  std::string dtype;     // fp32, fp16 or bf16
  std::vector<int64_t> entry;
  std::optional<int> window;

  int64_t entry_size() const { return product(entry); }
};

struct TextSettings {
  std::string tokenizer_class;
  bool split_special_tokens = false;
  bool clean_up_spaces = false;
  std::vector<std::string> refused_tokens;
};

// The fields of twostroke/bundle/manifest.py that generating needs.
struct Manifest {
  int format_version = 0;
  std::string target;
  std::string dtype;
  std::map<std::string, std::string> sha256;  // by file name. Format 1 has only the weights'.
  int vocab_size = 0;
  int max_length = 0;
  std::optional<std::string> max_length_reason;
  std::vector<StateTensor> state;
  std::optional<int> page_size;
  std::optional<Token> refused_token;
  int cpu_cache_bits = 32;
  TextSettings text;
};

class Bundle {
 public:
  explicit Bundle(const std::filesystem::path& folder);

  const std::filesystem::path& path() const { return path_; }
  const Manifest& manifest() const { return manifest_; }
  bool has(const std::string& name) const { return files_.contains(name); }
  const File& file(const std::string& name) const;
  void check_not_written() const;  // call it once the files have been read

 private:
  const File& hold(const std::string& name, const char* remedy = "Copy the bundle again, or export it again.");

  const std::filesystem::path path_;
  std::map<std::string, File> files_;
  Manifest manifest_;
};

}  // namespace twostroke
