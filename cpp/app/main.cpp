// twostroke-generate: `twostroke generate` with no Python. It calls the library through its public header.
#include <chrono>
#include <cstdio>

#include "arguments.h"
#include "output.h"
#include "prompts.h"

using namespace twostroke;

namespace {

void generate(const Arguments& arguments) {
  const std::vector<Prompt> prompts = read_prompts(arguments);
  Model model(arguments.bundle, arguments.load);

  Printer printer(prompts, arguments.token_ids);
  size_t tokens = 0;
  const auto start = std::chrono::steady_clock::now();
  const std::vector<Result> results = model.generate(prompts, arguments.options, [&](const Event& event) {
    ++tokens;
    if (!arguments.json) printer.add(event);
  });
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();

  if (arguments.json) print_json(prompts, results);
  std::fprintf(stderr, "%zu tokens in %.2f s, prefill included: %.1f tokens/s\n", tokens, seconds, tokens / seconds);
}

int failure(const char* message, int status) {
  std::fprintf(stderr, "error: %s\n", message);
  return status;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const Arguments arguments = parse_arguments(argc, argv);
    if (arguments.help) {
      print(help_text());
    } else {
      generate(arguments);
    }
    return 0;
  } catch (const UsageError& error) {
    return failure(error.what(), 2);
  } catch (const std::bad_alloc&) {
    return failure("there is no memory left. Free some, lower --max-batch, or export the model with --quantize.", 1);
  } catch (const std::exception& error) {
    return failure(error.what(), 1);
  }
}
