// What several nodes have in common.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

// The one T under that key, made from the arguments if nobody holds it.
template <class T, class... Arguments>
std::shared_ptr<T> shared(const std::string& key, const Arguments&... arguments) {
  static std::mutex mutex;
  static std::map<std::string, std::weak_ptr<T>> held;
  std::unique_lock lock(mutex);
  if (const auto found = held[key].lock()) return found;
  lock.unlock();  // other sessions may load meanwhile
  const auto made = std::make_shared<T>(arguments...);
  lock.lock();
  for (auto each = held.begin(); each != held.end();) each = each->second.expired() ? held.erase(each) : ++each;
  held[key] = made;
  return made;
}
