#include "bundle.h"

#include <charconv>
#include <cmath>

#include "errors.h"
#include "json.h"

namespace twostroke {
namespace {

namespace fs = std::filesystem;

constexpr int FORMAT_VERSION = 2;
constexpr char MANIFEST[] = "manifest.json";
constexpr char OWN_DIGEST[] = "manifest_sha256";
constexpr char CHANGED[] = "it has changed since the export";

// As Python's repr writes it.
std::string python_float(double number) {
  const bool is_plain = number == 0 || (std::abs(number) >= 1e-4 && std::abs(number) < 1e16);
  const auto format = is_plain ? std::chars_format::fixed : std::chars_format::scientific;
  char buffer[32];
  const std::string text(buffer, std::to_chars(buffer, std::end(buffer), number, format).ptr);
  return is_plain && text.find('.') == text.npos ? text + ".0" : text;
}

// As Python's json.dumps writes it, with sorted keys. The manifest's own digest is of that text.
std::string python_json(const Json& value) {
  if (value.is_number_float()) return python_float(value);
  if (value.is_primitive()) return value.dump(-1, ' ', /*ensure_ascii=*/true);
  std::string items;
  for (auto item = value.begin(); item != value.end(); ++item) {
    if (!items.empty()) items += ", ";
    if (value.is_object()) items += python_json(item.key()) + ": ";
    items += python_json(item.value());
  }
  return value.is_object() ? "{" + items + "}" : "[" + items + "]";
}

void check_is_folder(const fs::path& folder) {
  std::error_code error;
  const fs::file_status status = fs::status(folder, error);
  const char* remedy = ". Give the folder that `twostroke export` wrote.";
  if (folder.empty()) fail("the bundle's path is empty", remedy);
  if (status.type() == fs::file_type::not_found) fail(folder, " does not exist", remedy);
  if (error) fail("cannot open ", folder, ": ", error.message(), ".");
  if (!fs::is_directory(status)) fail(folder, " is not a folder", remedy);
  if (!fs::exists(folder / MANIFEST, error) && !error) {
    fail(folder, " is not a twostroke bundle: it has no ", MANIFEST, ". Make one with `twostroke export`.");
  }
}

void check_header(const Json& fields, const fs::path& folder) {
  if (!fields.is_object() || fields.value("format", Json()) != "twostroke") {
    fail(folder, " is not a twostroke bundle: its ", MANIFEST, " is another tool's. Make one with `twostroke export`.");
  }
  const int64_t version = fields.at("format_version");
  if (version > FORMAT_VERSION) {
    fail(folder, " has bundle format version ", version, ", which is newer than this release reads (", FORMAT_VERSION,
         "). Upgrade twostroke.");
  }
}

bool has_its_own_digest(Json fields) {
  if (!fields.contains(OWN_DIGEST)) return fields.at("format_version") == 1;
  const Json expected = fields.at(OWN_DIGEST);
  fields.erase(OWN_DIGEST);
  return expected == sha256(python_json(fields));
}

// Each layer had a key cache and a value cache, and there was no other state. The twin of bundle/format_1.py.
void migrate_format_1(Json& fields) {
  fields["sha256"]["weights.bin"] = fields.at("weights_sha256");
  const Json dtype = fields.at("target") == "cpu" ? "fp32" : fields.at("dtype");
  Json state = Json::array();
  int index = 0;
  for (const Json& layer : fields.at("layers")) {
    for (const char* part : {"key", "value"}) {
      state.push_back({{"input", join("past_", part, '.', index)},
                       {"output", join("present_", part, '.', index)},
                       {"kind", "paged"},
                       {"dtype", dtype},
                       {"entry", {layer.at("kv_heads"), layer.at("head_size")}}});
    }
    ++index;
  }
  fields["state"] = state;
}

Manifest to_manifest(const Json& fields) {
  Manifest manifest;
  fields.at("format_version").get_to(manifest.format_version);
  fields.at("target").get_to(manifest.target);
  fields.at("dtype").get_to(manifest.dtype);
  fields.at("sha256").get_to(manifest.sha256);
  fields.at("vocab_size").get_to(manifest.vocab_size);
  fields.at("max_length").get_to(manifest.max_length);
  manifest.max_length_reason = nullable<std::string>(fields, "max_length_reason");
  manifest.page_size = nullable<int>(fields, "page_size");
  manifest.refused_token = nullable<Token>(fields, "refused_token");
  manifest.cpu_cache_bits = fields.value("cpu_cache_bits", 32);
  for (const Json& tensor : fields.at("state")) {
    manifest.state.push_back({.input = tensor.at("input"),
                              .output = tensor.at("output"),
                              .is_paged = tensor.at("kind") == "paged",
                              .dtype = tensor.at("dtype"),
                              .entry = tensor.at("entry"),
                              .window = nullable<int>(tensor, "window")});
  }
  const Json text = fields.value("text", Json::object());
  manifest.text.tokenizer_class = text.value("tokenizer_class", "");
  manifest.text.split_special_tokens = text.value("split_special_tokens", false);
  manifest.text.clean_up_spaces = text.value("clean_up_spaces", false);
  manifest.text.refused_tokens = text.value("refused_tokens", std::vector<std::string>());
  return manifest;
}

// Format 1's manifest has no digest, so a size in it may be anything.
bool has_sound_sizes(const Manifest& manifest) {
  for (const StateTensor& tensor : manifest.state) {
    if (tensor.is_paged && tensor.entry.size() != 2) return false;
    for (const int64_t size : tensor.entry) {
      if (size < 1 || size > 1 << 20) return false;
    }
  }
  return manifest.vocab_size >= 1 && manifest.max_length >= 1 && manifest.page_size.value_or(1) >= 1;
}

void check_size(const File& file, uint64_t size) {
  if (file.size() == size) return;
  const char* fault = file.size() < size ? "truncated" : "changed";
  file.refuse(join("it was ", fault, ", to ", grouped(file.size()), " bytes from ", grouped(size)));
}

}  // namespace

Bundle::Bundle(const fs::path& folder) : path_(folder) {
  check_is_folder(folder);
  const File& manifest_file = hold(MANIFEST);
  Json fields = read_json(manifest_file);
  try {
    check_header(fields, folder);
    if (!has_its_own_digest(fields)) manifest_file.refuse(CHANGED);
    if (fields.at("task") != "generation") fail(folder, " does not generate: it is no decoder. Use it from Python.");
    if (fields.at("format_version") == 1) migrate_format_1(fields);
    manifest_ = to_manifest(fields);

    // Before the others, so that their digests show it if another export took the folder's place in between.
    hold("generation_config.json", "Correct it, or copy it again.");
    for (const auto& listed : fields.at("files").items()) check_size(hold(listed.key()), listed.value());
  } catch (const Json::exception& error) {
    manifest_file.refuse(summary(error));
  }
  if (!has_sound_sizes(manifest_)) manifest_file.refuse("a size in it is out of range");
  for (const auto& [name, digest] : manifest_.sha256) {
    if (!file(name).has_sha256(digest)) file(name).refuse(CHANGED);
  }
}

const File& Bundle::file(const std::string& name) const {
  if (!has(name)) files_.at(MANIFEST).refuse("it lists no " + name);
  return files_.at(name);
}

void Bundle::check_not_written() const {
  for (const auto& [name, file] : files_) file.check_not_written();
}

const File& Bundle::hold(const std::string& name, const char* remedy) {
  return files_.try_emplace(name, path_ / name, remedy).first->second;
}

}  // namespace twostroke
