#include "files.h"

#include <fcntl.h>
#include <openssl/sha.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>

#include "errors.h"

namespace twostroke {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr uint64_t LARGE_FILE = 4 << 20;
constexpr uint64_t READ_BYTES = 256 << 10;

// OpenSSL's newer interface reads a configuration file and sets up every algorithm, which a short run would notice.
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

class Sha256 {
 public:
  Sha256() { SHA256_Init(&state_); }
  void add(std::string_view bytes) { SHA256_Update(&state_, bytes.data(), bytes.size()); }

  std::string finish() {
    unsigned char digest[SHA256_DIGEST_LENGTH];
    SHA256_Final(digest, &state_);
    constexpr std::string_view DIGITS = "0123456789abcdef";
    std::string text;
    for (const unsigned char byte : digest) text += {DIGITS[byte >> 4], DIGITS[byte & 15]};
    return text;
  }

 private:
  SHA256_CTX state_;
};

std::chrono::nanoseconds since_epoch(const timespec& time) {
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

// A second write within one tick of the file system's clock would leave the file's times as they are.
bool has_settled(const struct stat& status) {
  const auto tick = status.st_ctim.tv_nsec == 0 ? 2000ms : 50ms;
  return std::chrono::system_clock::now().time_since_epoch() - since_epoch(status.st_ctim) >= tick;
}

std::optional<fs::path> folder_in(const char* variable) {
  const char* value = std::getenv(variable);
  if (!value || !*value) return std::nullopt;
  return value;
}

// As twostroke/user_cache.py finds it.
std::optional<fs::path> cache_root() {
  if (const auto own = folder_in("TWOSTROKE_CACHE")) return own;
  if (const auto shared = folder_in("XDG_CACHE_HOME")) return *shared / "twostroke";
  if (const auto home = folder_in("HOME")) return *home / ".cache/twostroke";
  return std::nullopt;
}

// An empty file, so that it cannot be half written.
std::string entry_of(std::string_view fact) { return "passed-" + sha256(fact); }

}  // namespace

File::File(fs::path path, std::string remedy) : path_(std::move(path)), remedy_(std::move(remedy)) {
  descriptor_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // opening a pipe would wait for its writer
  if (descriptor_ < 0) refuse(errno == ENOENT ? "it is missing" : std::strerror(errno));
  if (fstat(descriptor_, &status_) != 0 || !S_ISREG(status_.st_mode)) {
    close(descriptor_);
    refuse("it is not a file");
  }
}

File::~File() { close(descriptor_); }

std::string File::held_path() const { return join("/proc/self/fd/", descriptor_); }

std::string File::read() const { return read_at(0, size()); }

bool File::has_sha256(std::string_view expected) const {
  // No program can set back a ctime.
  const std::string fact = join("sha256 ", expected, ' ', status_.st_dev, ' ', status_.st_ino, ' ', size(), ' ',
                                since_epoch(status_.st_mtim).count(), ' ', since_epoch(status_.st_ctim).count());
  const bool may_remember = size() >= LARGE_FILE && has_settled(status_);
  if (may_remember && is_remembered(fact)) return true;

  Sha256 digest;
  for (uint64_t offset = 0; offset < size(); offset += READ_BYTES) {
    digest.add(read_at(offset, std::min(READ_BYTES, size() - offset)));
  }
  if (digest.finish() != expected) return false;
  if (may_remember) remember(fact);
  return true;
}

void File::check_not_written() const {
  struct stat now;
  if (fstat(descriptor_, &now) != 0) refuse(std::strerror(errno));
  if (now.st_size != status_.st_size || since_epoch(now.st_mtim) != since_epoch(status_.st_mtim)) {
    refuse("it was written to while it was being read");
  }
}

void File::refuse(std::string_view cause) const { fail("cannot read ", path_, ": ", cause, ". ", remedy_); }

std::string File::read_at(uint64_t offset, uint64_t count) const {
  std::string bytes(count, '\0');
  for (uint64_t done = 0; done < count;) {
    const ssize_t got = pread(descriptor_, bytes.data() + done, count - done, offset + done);
    if (got == 0) refuse("it was truncated as it was read");
    if (got < 0 && errno != EINTR) refuse(std::strerror(errno));
    if (got > 0) done += got;
  }
  return bytes;
}

std::string sha256(std::string_view bytes) {
  Sha256 digest;
  digest.add(bytes);
  return digest.finish();
}

std::string memory_file(std::string_view content) {
  static std::mutex mutex;
  static std::map<std::string, std::string> paths;  // by digest, so that loading a model again takes no more memory
  const std::lock_guard lock(mutex);
  std::string& path = paths[sha256(content)];
  if (!path.empty()) return path;

  const int descriptor = memfd_create("twostroke", MFD_CLOEXEC);
  if (descriptor < 0) fail("cannot make a file in memory: ", std::strerror(errno), ".");
  if (write(descriptor, content.data(), content.size()) != std::ssize(content)) {
    close(descriptor);
    fail("there is no memory for a library. Free some.");
  }
  return path = join("/proc/self/fd/", descriptor);
}

bool is_remembered(std::string_view fact) {
  const auto root = cache_root();
  std::error_code ignored;
  return root && fs::exists(*root / entry_of(fact), ignored);
}

void remember(std::string_view fact) {
  const auto root = cache_root();
  if (!root) return;
  std::error_code ignored;
  fs::create_directories(root->parent_path(), ignored);
  mkdir(root->c_str(), 0700);  // Python loads native code from there
  mknod((*root / entry_of(fact)).c_str(), S_IFREG | 0600, 0);
}

}  // namespace twostroke
