#include "text/document.h"

#include <algorithm>

#include "errors.h"
#include "json.h"
#include "text/unicode.h"

namespace twostroke::text {
namespace {

constexpr size_t DEEPEST = 64;
constexpr uint64_t LARGEST_NUMBER = 1 << 24;  // token ids index a table

// Takes the parser's events. It builds the tree, but for the two tables.
class TreeBuilder {
 public:
  TreeBuilder(Json& tree, BpeTables& tables) : tree_(tree), tables_(tables) {}

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_float(double value, const std::string&) { return add(value); }
  bool binary(Json::binary_t&) { return false; }

  bool number_unsigned(uint64_t value) {
    if (place_ != Place::vocabulary || value > LARGEST_NUMBER) return add(value);
    tables_.vocabulary.emplace_back(key_, value);
    return true;
  }

  bool string(std::string& value) {
    if (place_ != Place::merge) return add(value);
    tables_.merges.push_back(value);
    return true;
  }

  bool key(std::string& value) {
    key_ = value;
    return true;
  }

  bool start_object(size_t) { return is_at_models("vocab") ? enter(Place::vocabulary) : open(Json::object()); }
  bool end_object() { return place_ == Place::vocabulary ? enter(Place::tree) : close(); }

  bool start_array(size_t) {
    if (place_ == Place::merges) return enter(Place::merge);
    return is_at_models("merges") ? enter(Place::merges) : open(Json::array());
  }

  bool end_array() {
    if (place_ == Place::merge) {
      if (tables_.merges.size() != 2 * ++merge_count_) fail("model.merges[", merge_count_ - 1, "] is not a pair");
      return enter(Place::merges);
    }
    return place_ == Place::merges ? enter(Place::tree) : close();
  }

  bool parse_error(size_t, const std::string&, const Json::exception& error) {
    fail("it is not JSON (", summary(error), ")");
  }

 private:
  enum class Place { tree, vocabulary, merges, merge };

  bool is_at_models(std::string_view key) const {
    return place_ == Place::tree && open_.size() == 2 && outer_key_ == "model" && key_ == key;
  }

  bool enter(Place place) {
    place_ = place;
    return true;
  }

  Json& insert(Json value) {
    if (place_ != Place::tree) {
      fail(place_ == Place::vocabulary ? "model.vocab" : "model.merges", " has ", brief(value),
           ", which is not supported");
    }
    if (open_.empty()) return tree_ = std::move(value);
    Json& parent = *open_.back();
    if (parent.is_array()) return parent.emplace_back(std::move(value));
    return parent[key_] = std::move(value);
  }

  bool add(Json value) {
    insert(std::move(value));
    return true;
  }

  bool open(Json container) {
    if (open_.size() == DEEPEST) fail("it is nested more than ", DEEPEST, " deep");
    if (open_.size() == 1) outer_key_ = tree_.is_object() ? key_ : "";
    open_.push_back(&insert(std::move(container)));
    return true;
  }

  bool close() {
    open_.pop_back();
    return true;
  }

  Json& tree_;
  BpeTables& tables_;
  std::vector<Json*> open_;  // the containers that have not ended, the outermost first
  std::string outer_key_;    // of the second of those
  std::string key_;          // the latest
  Place place_ = Place::tree;
  size_t merge_count_ = 0;
};

}  // namespace

Value::Value(const Json& json, std::string path, Seen& seen) : json_(&json), path_(std::move(path)), seen_(&seen) {}

Value Value::operator[](const std::string& key) const {
  static const Json absent;
  if (!json_->is_object()) refuse();
  const auto found = json_->find(key);
  const Json& member = found == json_->end() ? absent : *found;
  seen_->read.insert(&member);
  return {member, path_.empty() ? key : path_ + "." + key, *seen_};
}

std::vector<Value> Value::items() const {
  if (!json_->is_array()) refuse();
  std::vector<Value> items;
  for (const Json& item : *json_) items.push_back({item, path_ + "[" + std::to_string(items.size()) + "]", *seen_});
  return items;
}

bool Value::is_null() const { return json_->is_null(); }

bool Value::flag() const {
  if (!json_->is_boolean()) refuse();
  return json_->get<bool>();
}

std::string Value::string() const {
  if (!json_->is_string()) refuse();
  return json_->get<std::string>();
}

char32_t Value::character() const {
  const std::u32string characters = to_utf32(string());
  if (characters.size() != 1) refuse();
  return characters[0];
}

int Value::number() const {
  if (!json_->is_number_unsigned() || json_->get<uint64_t>() > LARGEST_NUMBER) refuse();
  return json_->get<int>();
}

Tokens Value::tokens() const {
  Tokens tokens;
  for (const Value& item : items()) tokens.push_back(item.number());
  return tokens;
}

void Value::ignore(std::initializer_list<const char*> keys) const {
  for (const char* key : keys) seen_->ignored.insert((*this)[key].json_);
}

void Value::expect(std::initializer_list<std::string_view> jsons) const {
  if (std::find(jsons.begin(), jsons.end(), json_->dump()) == jsons.end()) refuse();
}

void Value::refuse(std::string_view circumstance) const {
  const std::string_view space = circumstance.empty() ? "" : " ";
  fail(path_.empty() ? "it" : path_, " is ", brief(*json_), ", which is not supported", space, circumstance);
}

void Value::refuse_unread() const {
  if (seen_->ignored.contains(json_)) return;
  if (json_->is_array()) {
    for (const Value& item : items()) item.refuse_unread();
  } else if (json_->is_object()) {
    for (auto member = json_->begin(); member != json_->end(); ++member) {
      const bool was_read = seen_->read.contains(&*member);
      const Value value = (*this)[member.key()];
      if (!was_read && !value.is_null()) value.refuse();
      value.refuse_unread();
    }
  }
}

Document::Document(std::string_view json) : tree_(std::make_unique<Json>()) {
  TreeBuilder builder(*tree_, tables_);
  Json::sax_parse(json, &builder);
}

Document::~Document() = default;

Value Document::root() { return {*tree_, "", seen_}; }

std::string in_quotes(std::string_view text) { return brief(std::string(text)); }

}  // namespace twostroke::text
