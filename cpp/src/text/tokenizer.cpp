#include "text/tokenizer.h"

namespace twostroke::text {

Tokenizer::Tokenizer(std::string_view json, bool splits_special_tokens)
    : Tokenizer(Document(json), splits_special_tokens) {}

Tokenizer::Tokenizer(Document&& file, bool splits_special_tokens)
    : model_(file.root()["model"], file.take_tables()),
      normalizer_(file.root()["normalizer"]),
      pre_tokenizer_(file.root()["pre_tokenizer"], normalizer_),
      post_processor_(file.root()["post_processor"]),
      decoder_(file.root()["decoder"]),
      splits_special_tokens_(splits_special_tokens) {
  file.root()["version"].expect({R"("1.0")"});
  read_added_tokens(file.root()["added_tokens"]);
  file.refuse_unread();
}

void Tokenizer::read_added_tokens(const Value& list) {
  Token next_id = model_.size();
  for (const Value& item : list.items()) {
    const std::string content = item["content"].string();
    const bool is_normalized = item["normalized"].flag();
    const AddedToken token{
        .id = item["id"].number(),
        .content = content,
        .spelling = is_normalized ? normalizer_(content) : content,
        .is_special = item["special"].flag(),
        .is_single_word = item["single_word"].flag(),
        .strips_left = item["lstrip"].flag(),
        .strips_right = item["rstrip"].flag(),
    };
    // `tokenizers` numbers the tokens itself, whatever the file says.
    const std::optional<Token> in_model = model_.id_of(content);
    if (token.id != (in_model ? *in_model : next_id++)) item["id"].refuse("at its place in the list");

    const auto [entry, is_new] = added_.emplace(token.id, token);
    AddedTokenFinder& finder = is_normalized ? after_normalizing_ : before_normalizing_;
    if (!is_new || !finder.add(entry->second)) item["content"].refuse("when it is empty, or the same as another");
  }
}

Tokens Tokenizer::encode(std::string_view text) const {
  Tokens ids = post_processor_.before;
  for (const Segment& segment : before_normalizing_.split(text, splits_special_tokens_)) {
    if (segment.id) {
      ids.push_back(*segment.id);
    } else {
      encode_normalized(normalizer_(segment.text), segment.text.data() == text.data(), ids);
    }
  }
  ids.insert(ids.end(), post_processor_.after.begin(), post_processor_.after.end());
  return ids;
}

void Tokenizer::encode_normalized(std::string_view text, bool is_first, Tokens& ids) const {
  for (const Segment& segment : after_normalizing_.split(text, splits_special_tokens_)) {
    if (segment.id) {
      ids.push_back(*segment.id);
    } else {
      Word whole{std::string(segment.text), is_first && segment.text.data() == text.data()};
      for (const Word& word : pre_tokenizer_(std::move(whole))) model_.encode(word.text, ids);
    }
  }
}

const std::string* Tokenizer::token_of(Token id) const {
  const auto added = added_.find(id);
  return added == added_.end() ? model_.token_of(id) : &added->second.spelling;
}

std::string Tokenizer::decode(std::span<const Token> ids) const {
  Decoder::Pieces tokens;
  for (const Token id : ids) {
    if (const std::string* token = token_of(id)) tokens.push_back(*token);
  }
  return decoder_(std::move(tokens));
}

}  // namespace twostroke::text
