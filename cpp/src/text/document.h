// Reads a JSON file so that nothing in it can be ignored by mistake. Its errors are clauses that name the value.
#pragma once

#include <deque>
#include <initializer_list>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <unordered_set>
#include <utility>
#include <vector>

#include "twostroke/twostroke.h"

namespace twostroke::text {

// One value in a document. A member that is absent is null.
class Value {
 public:
  Value operator[](const std::string& key) const;
  std::vector<Value> items() const;

  bool is_null() const;
  bool flag() const;
  std::string string() const;
  char32_t character() const;
  int number() const;  // a count or a token id
  Tokens tokens() const;

  void ignore(std::initializer_list<const char*> keys) const;        // members that change no id and no text
  void expect(std::initializer_list<std::string_view> jsons) const;  // refuses any other value
  [[noreturn]] void refuse(std::string_view circumstance = "") const;

 private:
  friend class Document;
  struct Seen {
    std::unordered_set<const nlohmann::json*> read;
    std::unordered_set<const nlohmann::json*> ignored;  // with all that they hold
  };

  Value(const nlohmann::json& json, std::string path, Seen& seen);
  void refuse_unread() const;

  const nlohmann::json* json_;
  std::string path_;  // as in pre_tokenizer.pretokenizers[0].type
  Seen* seen_;
};

// Nearly all of a tokenizer.json. A JSON tree of them would take most of the time to load.
struct BpeTables {
  std::deque<std::pair<std::string, Token>> vocabulary;
  std::deque<std::string> merges;  // the left and the right token of each, in turn
};

class Document {
 public:
  explicit Document(std::string_view json);
  ~Document();

  Value root();
  BpeTables take_tables() { return std::move(tables_); }  // model.vocab and model.merges, which the tree lacks
  void refuse_unread() { root().refuse_unread(); }        // any member that is not null, and was never looked up

 private:
  std::unique_ptr<nlohmann::json> tree_;
  BpeTables tables_;
  Value::Seen seen_;
};

// As JSON in ASCII, and cut short, to quote in an error.
std::string in_quotes(std::string_view text);

}  // namespace twostroke::text
