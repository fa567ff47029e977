// From a bundle and a caller's prompts to generations that the backend can run.
#include <algorithm>
#include <cstdio>
#include <future>
#include <mutex>
#include <random>

#include "backend.h"
#include "cores.h"
#include "errors.h"
#include "generation.h"
#include "numbers.h"

namespace twostroke {
namespace {

constexpr int MOST_BATCH = 4096;

std::string describe_capacity(const Manifest& manifest) {
  const std::string reason = manifest.max_length_reason ? " (" + *manifest.max_length_reason + ")" : "";
  return "this model holds " + grouped(manifest.max_length) + reason;
}

void check_range(const char* name, std::optional<int> count, int least, int most) {
  if (!count || (*count >= least && *count <= most)) return;
  fail(name, " must be a whole number from ", least, " to ", grouped(most), ", not ", *count, ".");
}

int gpu_index(std::string_view device) {
  if (device == "cuda") return 0;
  const int index = parse_number<int>(device.substr(device.starts_with("cuda:") ? 5 : 0)).value_or(-1);
  if (index < 0) fail("this is a tensorrt bundle, so its device is a GPU, such as cuda:0, and not '", device, "'.");
  return index;
}

std::unique_ptr<Backend> open_backend(const Bundle& bundle, LoadOptions options,
                                      const std::function<void()>& before_fork) {
  const Manifest& manifest = bundle.manifest();
  if (options.max_length > manifest.max_length) {
    fail("max_length is ", grouped(*options.max_length), ", and ", describe_capacity(manifest), ". Lower max_length.");
  }
  check_range("max_length", options.max_length, 1, manifest.max_length);
  check_range("max_batch", options.max_batch, 1, MOST_BATCH);
  check_range("threads", options.threads, 1, MOST_THREADS);
  if (options.engines == "") fail("the engines' path is empty. Give the folder that `twostroke build -o` wrote.");
  if (!options.threads) options.threads = usable_cores();

  if (manifest.target == "tensorrt") return open_tensorrt(bundle, options, gpu_index(options.device.value_or("cuda")));
  if (manifest.target != "cpu") {
    fail("this is a ", manifest.target, " bundle, which only Python runs. Export with --target cpu or tensorrt.");
  }
  if (options.device.value_or("cpu") != "cpu") fail("this is a cpu bundle, so it takes no GPU. Leave the device out.");
  return open_onnxruntime(bundle, options, before_fork);
}

// For each of a prompt's samples. Adding the index would give seed 1's first sample to seed 0 as its second.
uint64_t nth_seed(std::optional<uint64_t> seed, int index) {
  if (!seed) {
    std::random_device entropy;
    return std::uniform_int_distribution<uint64_t>()(entropy);
  }
  return index == 0 ? *seed : static_cast<uint64_t>(uniform(*seed, -1 - index) * 0x1p53);
}

bool has_idle_sampling_options(const Settings& settings, const Options& given) {
  const bool shapes_sampling = given.temperature > 0 || given.top_k > 0 || given.top_p > 0 || given.min_p > 0;
  return shapes_sampling && !given.do_sample.has_value() && !settings.do_sample;
}

class RaisedFlag {
 public:
  explicit RaisedFlag(bool& flag) : flag_(flag) { flag_ = true; }
  ~RaisedFlag() { flag_ = false; }

 private:
  bool& flag_;
};

}  // namespace

class Model::Loaded {
 public:
  Loaded(const Bundle& bundle, const LoadOptions& options)
      : manifest_(bundle.manifest()), defaults_(bundle), options_(options) {
    if (!options_.warn) options_.warn = [](const std::string&) {};
    auto text = std::async(std::launch::async, [&] { return load_codec(bundle); });
    backend_ = open_backend(bundle, options_, [&] { text.wait(); });
    text_ = text.get();
    bundle.check_not_written();
  }

  std::vector<Result> generate(const std::vector<Prompt>& prompts, const Options& given, const OnEvent& on_event) {
    const std::lock_guard turn(mutex_);
    if (is_generating_) fail("a callback must not call the model that called it. Call it once generate has returned.");
    const RaisedFlag generating(is_generating_);
    const Settings settings = resolve(given);
    std::vector<Generation> generations;
    for (size_t index = 0; index < prompts.size(); ++index) {
      try {
        add_generations(prompts[index], settings, given, generations);
      } catch (const Error& error) {
        if (prompts.size() == 1) throw;
        fail("prompt ", index + 1, " of ", prompts.size(), ": ", error.what());
      }
    }
    run_all(generations, *backend_, on_event);
    std::vector<Result> results;
    for (const Generation& generation : generations) results.push_back(generation.result());
    return results;
  }

 private:
  int max_length() const { return backend_->limits().max_length; }

  std::string capacity() const {
    if (max_length() == manifest_.max_length) return describe_capacity(manifest_);
    return join("this model was loaded with max_length=", max_length());
  }

  const Codec& need_codec(const char* purpose, const char* way_out) const {
    if (!text_.codec) fail("cannot ", purpose, ": ", text_.refusal, ". ", way_out);
    return *text_.codec;
  }

  Settings resolve(const Options& given) const {
    Settings settings = defaults_.resolve(given);
    if (!settings.stop.empty()) need_codec("find stop strings", "End at a token with eos_token_id, or use Python.");
    const std::optional<Token> refused = manifest_.refused_token;
    if (refused && std::ranges::count(settings.eos_token_id, *refused) == 0) {
      settings.suppress_tokens.push_back(*refused);  // the next step would read it
    }
    if (has_idle_sampling_options(settings, given)) {
      options_.warn("decoding is greedy, so temperature, top_k, top_p and min_p have no effect. Turn on do_sample.");
    }
    return settings;
  }

  void add_generations(const Prompt& prompt, const Settings& settings, const Options& given,
                       std::vector<Generation>& generations) const {
    const Tokens tokens = read(prompt, settings.bos_token_id);
    const int room = max_length() - tokens.size();
    const int new_tokens = count_new_tokens(settings, given, tokens.size(), room);
    if (new_tokens > room) {
      fail("the prompt has ", grouped(tokens.size()), " tokens and asks for ", grouped(new_tokens), " more, and ",
           capacity(), ". Shorten the prompt", room ? ", or lower max_new_tokens to " + grouped(room) : "", ".");
    }
    for (int sample = 0; sample < settings.num_return_sequences; ++sample) {
      auto stream = text_.codec ? text_.codec->stream(tokens, settings.stop, settings.skip_special_tokens) : nullptr;
      const uint64_t seed = nth_seed(settings.seed, sample);
      generations.emplace_back(generations.size(), tokens, new_tokens, settings, seed, std::move(stream));
    }
  }

  Tokens read(const Prompt& prompt, std::optional<Token> start_token) const {
    const std::string* text = std::get_if<std::string>(&prompt);
    Tokens tokens = text ? encode(*text) : std::get<Tokens>(prompt);
    if (std::ssize(tokens) > max_length()) refuse_length(grouped(tokens.size()));
    if (tokens.empty() && start_token) tokens.push_back(*start_token);
    if (tokens.empty()) fail("the prompt is empty. Give at least one token, or a bos_token_id to start from.");
    for (const Token token : tokens) check_token(token);
    return tokens;
  }

  Tokens encode(const std::string& text) const {
    if (text.empty()) return {};
    const std::optional<Tokens> tokens = need_codec("read a text prompt", "Give token ids.").encode(text, max_length());
    if (!tokens) refuse_length("more than " + grouped(max_length()));
    return *tokens;
  }

  void check_token(Token token) const {
    if (token < 0 || token >= manifest_.vocab_size) {
      fail("token id ", token, " is out of range: this model's run from 0 to ", grouped(manifest_.vocab_size - 1), ".");
    }
    if (token == manifest_.refused_token) {
      fail("token id ", token, " is the padding token, which this model gives no position of its own, and a bundle ",
           "cannot read. Leave it out: prompts need no padding.");
    }
  }

  [[noreturn]] void refuse_length(const std::string& count) const {
    fail("the prompt has ", count, " tokens, and ", capacity(), ". Shorten the prompt.");
  }

  const Manifest manifest_;
  const Defaults defaults_;
  LoadOptions options_;
  std::unique_ptr<Backend> backend_;
  LoadedCodec text_;
  std::recursive_mutex mutex_;  // so that a callback's call gets an error, and does not wait for ever
  bool is_generating_ = false;
};

void print_warning(const std::string& message) { std::fprintf(stderr, "warning: %s\n", message.c_str()); }

Model::Model(const std::filesystem::path& bundle, const LoadOptions& options)
    : loaded_(std::make_unique<Loaded>(Bundle(bundle), options)) {}

Model::Model(Model&&) noexcept = default;
Model& Model::operator=(Model&&) noexcept = default;
Model::~Model() = default;

std::vector<Result> Model::generate(const std::vector<Prompt>& prompts, const Options& options,
                                    const OnEvent& on_event) {
  if (!loaded_) fail("this Model was moved from. Call the one that it was moved to.");
  return loaded_->generate(prompts, options, on_event);
}

}  // namespace twostroke
