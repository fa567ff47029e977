#include "text/stages.h"

namespace twostroke::text {
namespace {

void read_template(const Value& step, Tokens& before, Tokens& after) {
  step.ignore({"pair", "special_tokens"});  // of the latter, only those that a single text has are read
  int texts = 0;
  for (const Value& piece : step["single"].items()) {
    const bool is_text = !piece["Sequence"].is_null();
    const Value inner = piece[is_text ? "Sequence" : "SpecialToken"];
    inner.ignore({"type_id"});
    if (is_text) {
      inner["id"].expect({R"("A")"});
      ++texts;
    } else {
      Tokens& side = texts == 0 ? before : after;
      for (const Token token : step["special_tokens"][inner["id"].string()]["ids"].tokens()) side.push_back(token);
    }
  }
  if (texts != 1) step["single"].refuse();
}

Token read_named_token(const Value& name_and_id) {
  const std::vector<Value> items = name_and_id.items();
  if (items.size() != 2) name_and_id.refuse();
  return items[1].number();
}

}  // namespace

PostProcessor::PostProcessor(const Value& stage) {
  for (const Value& step : steps_of(stage, "processors")) {
    const Value type = step["type"];
    if (type.string() == "ByteLevel") {  // it changes only offsets
      step.ignore({"add_prefix_space", "trim_offsets", "use_regex"});
    } else if (!before.empty() || !after.empty()) {
      type.refuse("after a step that adds tokens");
    } else if (type.string() == "TemplateProcessing") {
      read_template(step, before, after);
    } else if (type.string() == "RobertaProcessing") {
      step.ignore({"add_prefix_space", "trim_offsets"});
      before = {read_named_token(step["cls"])};
      after = {read_named_token(step["sep"])};
    } else {
      type.refuse();
    }
  }
}

}  // namespace twostroke::text
