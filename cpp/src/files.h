// Files that are held open, their digests, and what the per-user cache remembers between runs.
#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace twostroke {

// It stays the same file even if another takes its name.
class File {
 public:
  // `remedy` ends each error about it, as in "Copy the bundle again, or export it again."
  File(std::filesystem::path path, std::string remedy);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  const std::filesystem::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  std::string held_path() const;  // names this very file, for a library that takes a path
  uint64_t size() const { return status_.st_size; }

  std::string read() const;
  bool has_sha256(std::string_view expected) const;  // for a large file, a match is remembered until it is written to
  void check_not_written() const;                    // since it was opened
  [[noreturn]] void refuse(std::string_view cause) const;

 private:
  std::string read_at(uint64_t offset, uint64_t count) const;

  const std::filesystem::path path_;
  const std::string remedy_;
  int descriptor_;
  struct stat status_;
};

std::string sha256(std::string_view bytes);  // in hexadecimal

// The path of a file in memory with this content, for dlopen: what runs is then what had the right digest, whatever
// happens to its file. It stays open for good, since the loader knows a library by its path.
std::string memory_file(std::string_view content);

// A fact is any text that names all that a passed check rested on. Where there is no cache, nothing is remembered.
bool is_remembered(std::string_view fact);
void remember(std::string_view fact);

}  // namespace twostroke
