#include "onnxruntime/kernels.h"

#include <onnxruntime_c_api.h>

#include <algorithm>
#include <fstream>
#include <iterator>
#include <map>
#include <optional>
#include <set>
#include <sstream>

#include "errors.h"
#include "json.h"
#include "onnxruntime/known_answers.h"

namespace twostroke {
namespace {

const std::string INDEX = "kernels.json";
const std::string GRAPH = "graph.onnx";
const std::string CASES = "known-answers.json";
const std::string TENSORS = "known-answers.zlib";
const std::string REMEDY = "Copy the whole folder again, or build it again.";

struct Build {
  std::string name;
  std::string file;
  std::set<std::string> instructions;  // as /proc/cpuinfo names them
};

struct Index {
  std::map<std::string, std::string> bundle;  // the SHA-256 of the graph and the weights that it was built for
  std::map<std::string, std::string> files;   // each one's SHA-256, by name
  std::vector<Build> builds;                  // the fastest first
};

struct Cpu {
  std::string kind;             // what tells it from another
  std::set<std::string> flags;  // Linux lists only the instructions that it supports too
};

Cpu read_cpu() {
  const std::set<std::string> fields = {"vendor_id", "cpu family", "model", "stepping", "microcode", "flags"};
  Cpu cpu;
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line) && !line.empty();) {  // the first processor's
    const std::string field = line.substr(0, line.find_first_of("\t:"));
    if (fields.contains(field)) cpu.kind += line + '\n';
    if (field == "flags") {
      std::istringstream words(line.substr(line.find(':') + 1));
      cpu.flags.insert(std::istream_iterator<std::string>(words), {});
    }
  }
  return cpu;
}

Index read_index(const std::filesystem::path& folder) {
  std::error_code ignored;
  if (!std::filesystem::exists(folder / INDEX, ignored)) {
    fail(folder, " holds no CPU kernels: it has no ", INDEX, ". Make them with `twostroke build BUNDLE -o DIR`.");
  }
  const File file(folder / INDEX, REMEDY);
  try {
    const Json fields = read_json(file);
    const auto release = fields.at("release").get<std::string>();
    if (release != TWOSTROKE_VERSION) {
      fail("the kernels in ", folder, " were built by twostroke ", release, ", and this is " TWOSTROKE_VERSION,
           ". Build them again.");
    }
    Index index;
    fields.at("bundle").get_to(index.bundle);
    fields.at("files").get_to(index.files);
    for (const Json& each : fields.at("builds")) {
      Build& build = index.builds.emplace_back();
      each.at("name").get_to(build.name);
      each.at("file").get_to(build.file);
      each.at("instructions").get_to(build.instructions);
    }
    return index;
  } catch (const Json::exception& error) {
    file.refuse(summary(error));
  }
}

class Folder {
 public:
  Folder(const std::filesystem::path& path, std::function<void()> before_fork)
      : path_(path), index_(read_index(path)), before_fork_(std::move(before_fork)) {}

  void check_built_for(const Bundle& bundle) const {
    // Format 1 records no digest of its graphs.
    const std::map<std::string, std::string> digests = {
        {"prefill.onnx", sha256(bundle.file("prefill.onnx").read())},
        {"weights.bin", bundle.manifest().sha256.at("weights.bin")},
    };
    if (digests != index_.bundle) {
      fail("the kernels in ", path_, " were built for another bundle than ", bundle.path(), ". Build them again.");
    }
  }

  std::string read(const std::string& name) const {
    const File file(path_ / name, REMEDY);
    std::string content = file.read();
    if (sha256(content) != digest_of(name)) file.refuse("it is truncated or changed");
    return content;
  }

  std::string choose_library(const std::function<void(const std::string&)>& warn) {
    const Cpu cpu = read_cpu();
    std::string faults;
    for (const Build& build : index_.builds) {
      if (!std::ranges::includes(cpu.flags, build.instructions)) continue;
      const std::string library = memory_file(read(build.file));
      if (const auto fault = find_fault(build, library, cpu)) {
        faults += join(" [", build.name, "] the library ", *fault, ".");
        continue;
      }
      if (!faults.empty()) warn(join("twostroke is running its CPU kernels on ", build.name, ", more slowly:", faults));
      return library;
    }
    if (faults.empty()) {
      fail("this CPU can run none of the kernels in ", path_, ", which need x86-64 with AVX2 at least. ",
           "Leave out --engines.");
    }
    fail("none of the kernels in ", path_, " work on this machine:", faults,
         " Build them again on a system like this one, or leave out --engines.");
  }

 private:
  const std::string& digest_of(const std::string& name) const {
    const auto found = index_.files.find(name);
    if (found == index_.files.end()) fail("cannot read ", path_ / INDEX, ": it does not list ", name, ". ", REMEDY);
    return found->second;
  }

  // Only a pass is remembered, since a machine that is short of memory or time can fail a sound library.
  std::optional<std::string> find_fault(const Build& build, const std::string& library, const Cpu& cpu) {
    const std::string fact = join(digest_of(build.file), " gave ", digest_of(CASES), " ", digest_of(TENSORS),
                                  " with onnxruntime ", OrtGetApiBase()->GetVersionString(), " on ", cpu.kind);
    if (is_remembered(fact)) return std::nullopt;
    if (!known_answers_) known_answers_.emplace(read(CASES), read(TENSORS));
    before_fork_();
    auto fault = known_answers_->find_fault(library);
    if (!fault) remember(fact);
    return fault;
  }

  const std::filesystem::path path_;
  const Index index_;
  const std::function<void()> before_fork_;
  std::optional<KnownAnswers> known_answers_;
};

}  // namespace

ShippedKernels shipped_kernels(const Bundle& bundle, const std::filesystem::path& path,
                               const std::function<void(const std::string&)>& warn,
                               const std::function<void()>& before_fork) {
  Folder folder(path, before_fork);
  folder.check_built_for(bundle);
  std::string graph = folder.read(GRAPH);
  return {folder.choose_library(warn), std::move(graph)};
}

}  // namespace twostroke
