// The stages of a tokenizer.json around its model. Each is a list of steps, and an unknown step is refused.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "text/document.h"

namespace twostroke::text {

// The steps of a stage, with each Sequence opened. `list` is what this stage calls a Sequence's steps.
inline std::vector<Value> steps_of(const Value& stage, const std::string& list) {
  if (stage.is_null()) return {};
  if (stage["type"].string() != "Sequence") return {stage};
  std::vector<Value> steps;
  for (const Value& item : stage[list].items()) {
    for (const Value& step : steps_of(item, list)) steps.push_back(step);
  }
  return steps;
}

class Normalizer {
 public:
  using Step = std::function<std::string(std::string_view)>;

  explicit Normalizer(const Value& stage);
  bool is_empty() const { return steps_.empty(); }
  std::string operator()(std::string_view text) const;

 private:
  std::vector<Step> steps_;
};

// No token spans two words.
struct Word {
  std::string text;  // never empty
  bool is_first;     // it starts where the whole text does
};

class PreTokenizer {
 public:
  using Step = std::function<std::vector<Word>(const Word&)>;

  PreTokenizer(const Value& stage, const Normalizer& normalizer);
  std::vector<Word> operator()(Word whole) const;

 private:
  std::vector<Step> steps_;
};

// The tokens that go around a single text.
struct PostProcessor {
  explicit PostProcessor(const Value& stage);

  Tokens before;
  Tokens after;
};

class Decoder {
 public:
  using Pieces = std::vector<std::string>;
  using Step = std::function<Pieces(Pieces)>;

  explicit Decoder(const Value& stage);
  std::string operator()(Pieces tokens) const;

 private:
  std::vector<Step> steps_;
  std::string separator_;
};

}  // namespace twostroke::text
