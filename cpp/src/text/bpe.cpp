#include "text/bpe.h"

#include <cstdio>
#include <queue>

#include "errors.h"
#include "text/unicode.h"

namespace twostroke::text {
namespace {

constexpr Token MERGED_AWAY = -1;

uint64_t hash_of(std::string_view token) { return std::hash<std::string_view>()(token); }

uint64_t hash_of(Token left, Token right) { return static_cast<uint64_t>(left) << 24 ^ right; }

}  // namespace

Bpe::Bpe(const Value& model, BpeTables tables)
    : vocabulary_(std::move(tables.vocabulary)), ids_(vocabulary_.size()), ranks_(tables.merges.size() / 2) {
  model["type"].expect({R"("BPE")"});
  model["dropout"].expect({"null", "0.0"});
  model["continuing_subword_prefix"].expect({"null", R"("")"});
  model["end_of_word_suffix"].expect({"null", R"("")"});
  if (!model["unk_token"].is_null()) unknown_ = model["unk_token"].string();
  fuses_unknown_ = model["fuse_unk"].flag();
  falls_back_to_bytes_ = model["byte_fallback"].flag();
  prefers_whole_words_ = model["ignore_merges"].flag();
  index_vocabulary();
  index_merges(tables.merges);
}

void Bpe::index_vocabulary() {
  for (const auto& [token, id] : vocabulary_) {
    if (id >= std::ssize(tokens_)) tokens_.resize(id + 1);
    if (tokens_[id]) fail("model.vocab has the id ", id, " twice");
    if (id_of(token)) fail("model.vocab has ", in_quotes(token), " twice");
    tokens_[id] = &token;
    ids_.set(hash_of(token), [](Token) { return false; }, id);
  }
}

void Bpe::index_merges(const std::deque<std::string>& merges) {
  const auto known_id = [&](std::string_view token) {
    const std::optional<Token> id = id_of(token);
    if (!id) fail("model.merges needs ", in_quotes(token), ", which model.vocab lacks");
    return *id;
  };
  merges_.reserve(merges.size() / 2);
  for (int32_t rank = 0; rank < std::ssize(merges) / 2; ++rank) {
    const std::string& left = merges[2 * rank];
    const std::string& right = merges[2 * rank + 1];
    const Merge merge{known_id(left), known_id(right), known_id(left + right)};
    merges_.push_back(merge);
    const auto is_same = [&](int32_t other) { return merges_[other].joins(merge.left, merge.right); };
    ranks_.set(hash_of(merge.left, merge.right), is_same, rank);  // of a pair that is listed twice, the later counts
  }
}

std::optional<Token> Bpe::id_of(std::string_view token) const {
  return ids_.find(hash_of(token), [&](Token id) { return *tokens_[id] == token; });
}

const std::string* Bpe::token_of(Token id) const { return id >= 0 && id < std::ssize(tokens_) ? tokens_[id] : nullptr; }

std::optional<int32_t> Bpe::rank_of(Token left, Token right) const {
  return ranks_.find(hash_of(left, right), [&](int32_t rank) { return merges_[rank].joins(left, right); });
}

void Bpe::encode(std::string_view word, Tokens& ids) const {
  if (const std::optional<Token> whole = prefers_whole_words_ ? id_of(word) : std::nullopt) {
    ids.push_back(*whole);
    return;
  }
  Tokens symbols = character_ids(word);
  merge(symbols);
  ids.insert(ids.end(), symbols.begin(), symbols.end());
}

// None unless each byte has a token.
Tokens Bpe::byte_ids(std::string_view character) const {
  Tokens ids;
  for (const unsigned char byte : character) {
    char token[sizeof "<0x00>"];
    std::snprintf(token, sizeof token, "<0x%02X>", byte);
    const std::optional<Token> id = id_of(token);
    if (!id) return {};
    ids.push_back(*id);
  }
  return ids;
}

// As in `tokenizers`, a character is dropped if there is no token for unknown ones, and that token comes after any
// bytes that follow the character.
Tokens Bpe::character_ids(std::string_view word) const {
  Tokens ids;
  std::optional<Token> pending;  // an unknown character's
  const auto add_pending = [&] {
    if (pending) ids.push_back(*pending);
    pending.reset();
  };
  while (!word.empty()) {
    const std::string_view character = word.substr(0, first_character(word).size);
    word.remove_prefix(character.size());
    if (const std::optional<Token> id = id_of(character)) {
      add_pending();
      ids.push_back(*id);
    } else if (const Tokens bytes = falls_back_to_bytes_ ? byte_ids(character) : Tokens(); !bytes.empty()) {
      ids.insert(ids.end(), bytes.begin(), bytes.end());
    } else if (unknown_) {
      if (!fuses_unknown_) add_pending();
      pending = id_of(*unknown_);
      if (!pending) fail("the tokenizer has no token for ", in_quotes(character), ". Leave it out of the text.");
    }
  }
  add_pending();
  return ids;
}

// The symbols are a linked list, and the pairs that can merge wait in a heap, so a long word takes n log n steps.
void Bpe::merge(Tokens& symbols) const {
  const int64_t count = std::ssize(symbols);
  std::vector<int64_t> previous(count);
  std::vector<int64_t> next(count);
  const auto rank_at = [&](int64_t left) -> std::optional<int32_t> {
    if (left < 0 || symbols[left] == MERGED_AWAY || next[left] == count) return std::nullopt;
    return rank_of(symbols[left], symbols[next[left]]);
  };
  using Candidate = std::pair<int32_t, int64_t>;  // the rank, and the left symbol's place
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
  const auto consider = [&](int64_t left) {
    if (const std::optional<int32_t> rank = rank_at(left)) candidates.emplace(*rank, left);
  };

  for (int64_t place = 0; place < count; ++place) {
    previous[place] = place - 1;
    next[place] = place + 1;
    consider(place);
  }
  while (!candidates.empty()) {
    const auto [rank, left] = candidates.top();
    candidates.pop();
    const Token merged = merges_[rank].merged;
    const std::optional<int32_t> current = rank_at(left);
    if (!current || merges_[*current].merged != merged) continue;  // one of the two has merged since
    const int64_t right = next[left];
    symbols[left] = merged;
    symbols[right] = MERGED_AWAY;
    next[left] = next[right];
    if (next[left] < count) previous[next[left]] = left;
    consider(previous[left]);
    consider(left);
  }
  std::erase(symbols, MERGED_AWAY);
}

}  // namespace twostroke::text
