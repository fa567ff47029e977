// Byte-pair encoding: the vocabulary, and the merges that turn a word's characters into tokens.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/document.h"
#include "text/hash_index.h"

namespace twostroke::text {

class Bpe {
 public:
  Bpe(const Value& model, BpeTables tables);

  Token size() const { return vocabulary_.size(); }
  std::optional<Token> id_of(std::string_view token) const;
  const std::string* token_of(Token id) const;            // null if there is none
  void encode(std::string_view word, Tokens& ids) const;  // appends

 private:
  struct Merge {
    Token left;
    Token right;
    Token merged;

    bool joins(Token first, Token second) const { return left == first && right == second; }
  };

  void index_vocabulary();
  void index_merges(const std::deque<std::string>& merges);
  std::optional<int32_t> rank_of(Token left, Token right) const;
  Tokens byte_ids(std::string_view character) const;
  Tokens character_ids(std::string_view word) const;
  void merge(Tokens& symbols) const;

  const std::deque<std::pair<std::string, Token>> vocabulary_;
  std::vector<const std::string*> tokens_;  // by id
  HashIndex ids_;                           // by token
  std::vector<Merge> merges_;               // by rank. The lowest goes first.
  HashIndex ranks_;                         // by the two ids

  std::optional<std::string> unknown_;
  bool fuses_unknown_;
  bool falls_back_to_bytes_;
  bool prefers_whole_words_;
};

}  // namespace twostroke::text
