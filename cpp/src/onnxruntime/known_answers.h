// Replays the kernels' tests, as twostroke/cpu_kernels/self_test/recording.py wrote them down.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace twostroke {

class KnownAnswers {
 public:
  KnownAnswers(std::string_view cases, std::string_view compressed_tensors);
  ~KnownAnswers();

  // What the library at that path did wrong, if anything. It runs in a child process, which it may crash or hang.
  std::optional<std::string> find_fault(const std::string& library) const;

 private:
  class Recording;
  std::unique_ptr<const Recording> recording_;
};

}  // namespace twostroke
