// What several nodes have in common.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

// The one T under that key. If nobody holds it, `make()` gives a new one.
template <class T, class Make>
std::shared_ptr<T> shared(const std::string& key, const Make& make) {
  static std::mutex mutex;
  static std::map<std::string, std::weak_ptr<T>> held;
  std::unique_lock lock(mutex);
  if (const auto found = held[key].lock()) return found;
  lock.unlock();  // other sessions may load meanwhile
  const std::shared_ptr<T> made = make();
  lock.lock();
  for (auto each = held.begin(); each != held.end();) each = each->second.expired() ? held.erase(each) : ++each;
  held[key] = made;
  return made;
}
