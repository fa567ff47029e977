// The command line. Its flags are those of `twostroke generate`.
#pragma once

#include <twostroke/twostroke.h>

struct Arguments {
  std::filesystem::path bundle;
  std::vector<std::string> prompts;
  std::optional<std::filesystem::path> prompts_file;
  bool token_ids = false;
  bool json = false;
  bool help = false;
  twostroke::LoadOptions load;
  twostroke::Options options;
};

// The command line is at fault, and not the bundle or a prompt.
struct UsageError : twostroke::Error {
  using Error::Error;
};

Arguments parse_arguments(int argc, char** argv);
std::string help_text();
