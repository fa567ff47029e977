#include "output.h"

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <nlohmann/json.hpp>

using namespace twostroke;
using Json = nlohmann::ordered_json;

void print(std::string_view text) {
  const bool is_written = std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0;
  if (!is_written) throw Error(std::string("cannot write the output: ") + std::strerror(errno) + ".");
}

void print_json(std::span<const Prompt> prompts, std::span<const Result> results) {
  const size_t samples = results.size() / prompts.size();
  Json rows = Json::array();
  for (const Result& result : results) {
    Json row;
    std::visit([&](const auto& prompt) { row["prompt"] = prompt; }, prompts[rows.size() / samples]);
    row["text"] = result.text ? Json(*result.text) : Json();
    row["token_ids"] = result.token_ids;
    row["finish_reason"] = result.finish_reason == FinishReason::stop ? "stop" : "length";
    row["logprobs"] = nullptr;
    row["score"] = nullptr;
    row["top_logprobs"] = nullptr;
    row["usage"] = {{"prompt_tokens", result.prompt_tokens},
                    {"completion_tokens", result.token_ids.size()},
                    {"cached_tokens", 0},
                    {"reasoning_tokens", 0}};
    row["reasoning"] = "";
    row["tool_calls"] = Json::array();
    rows.push_back(std::move(row));
  }
  print(rows.dump(2) + "\n");
}

void Printer::add(const Event& event) {
  const bool is_first = !lines_.contains(event.index);
  const std::string* prompt = std::get_if<std::string>(&prompts_[event.prompt]);
  Line& line = lines_[event.index];
  if (as_ids_ || !prompt) {
    line.unprinted += (is_first ? "" : " ") + std::to_string(event.token_id);
  } else {
    line.unprinted += (is_first ? *prompt : "") + event.text;
  }
  line.is_finished = event.finish_reason.has_value();
  if (line.is_finished) line.unprinted += '\n';

  while (lines_.contains(current_)) {
    print(std::exchange(lines_[current_].unprinted, ""));
    if (!lines_[current_].is_finished) break;
    lines_.erase(current_++);
  }
}
