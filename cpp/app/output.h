// Standard output, in the forms of `twostroke generate`.
#pragma once

#include <twostroke/twostroke.h>

#include <span>
#include <string_view>

// Writes it at once. Throws if it cannot be written.
void print(std::string_view text);

void print_json(std::span<const twostroke::Prompt> prompts, std::span<const twostroke::Result> results);

// Prints each result's line as its tokens come. A line waits only for those before it.
class Printer {
 public:
  Printer(std::span<const twostroke::Prompt> prompts, bool as_ids) : prompts_(prompts), as_ids_(as_ids) {}
  void add(const twostroke::Event& event);

 private:
  struct Line {
    std::string unprinted;
    bool is_finished = false;
  };

  const std::span<const twostroke::Prompt> prompts_;
  const bool as_ids_;
  std::map<std::size_t, Line> lines_;  // those that have begun, and are not all printed
  std::size_t current_ = 0;
};
