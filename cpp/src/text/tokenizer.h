// A tokenizer.json, run as `tokenizers` runs it.
#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>

#include "text/added_tokens.h"
#include "text/bpe.h"
#include "text/stages.h"

namespace twostroke::text {

class Tokenizer {
 public:
  // Its errors are clauses that name the part of the file that it cannot follow.
  Tokenizer(std::string_view json, bool splits_special_tokens);

  Tokens encode(std::string_view text) const;            // valid UTF-8. With the post-processor's tokens.
  std::string decode(std::span<const Token> ids) const;  // special tokens included
  const std::string* token_of(Token id) const;           // null for an id that only pads the vocabulary
  const std::map<Token, AddedToken>& added_tokens() const { return added_; }

 private:
  Tokenizer(Document&& file, bool splits_special_tokens);
  void read_added_tokens(const Value& list);
  void encode_normalized(std::string_view text, bool is_first, Tokens& ids) const;

  const Bpe model_;
  const Normalizer normalizer_;
  const PreTokenizer pre_tokenizer_;
  const PostProcessor post_processor_;
  const Decoder decoder_;
  const bool splits_special_tokens_;
  std::map<Token, AddedToken> added_;
  AddedTokenFinder before_normalizing_;
  AddedTokenFinder after_normalizing_;
};

}  // namespace twostroke::text
