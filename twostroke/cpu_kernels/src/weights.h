// A matrix, read from the weights file and laid out in the order in which a product reads it.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "ort.h"
#include "simd.h"

class Mapping {
 public:
  Mapping() = default;

  // Zeros. A step reads all the weights, and would miss the TLB on every small page. Either advice may be refused.
  explicit Mapping(size_t bytes) {
    map(bytes, PROT_READ | PROT_WRITE, MAP_ANONYMOUS, -1, 0);
    madvise(start_.get(), bytes, MADV_HUGEPAGE);
    madvise(start_.get(), bytes, POPULATE_WRITE);
  }

  Mapping(const std::string& path, int64_t offset, int64_t bytes) {
    struct File {
      int descriptor;
      ~File() { close(descriptor); }
    } file{open(path.c_str(), O_RDONLY | O_CLOEXEC)};
    struct stat status;
    require(file.descriptor >= 0 && !fstat(file.descriptor, &status), "the weights file cannot be opened");
    require(offset >= 0 && offset % 4 == 0 && offset <= status.st_size - bytes, "a weight is outside the weights file");
    skipped_ = offset % getpagesize();
    map(skipped_ + bytes, PROT_READ, MAP_POPULATE, file.descriptor, offset - skipped_);
  }

  template <class T>
  T* as() const { return reinterpret_cast<T*>(start_.get() + skipped_); }

 private:
  static constexpr int POPULATE_WRITE = 23;  // glibc names it from 2.35

  void map(size_t bytes, int protection, int flags, int descriptor, int64_t offset) {
    void* start = mmap(nullptr, bytes, protection, flags | MAP_PRIVATE, descriptor, offset);
    require(start != MAP_FAILED, "there is no memory left for the weights");
    start_.reset(static_cast<char*>(start), [bytes](char* mapped) { munmap(mapped, bytes); });
  }

  std::shared_ptr<char> start_;
  int64_t skipped_ = 0;
};

// One row of a panel of floats.
template <class Packed>
INLINE void unpack(const Packed* from, Floats& left, Floats& right) {
  left = widen(from), right = widen(from + LANES);
}

// Each lane holds a value of either half, since a shift and a mask are cheaper than moving values between lanes.
INLINE void unpack(const BFloat16* from, Floats& left, Floats& right) {
  left = Floats(WIDE(slli_epi32)(load<Register>(from), 16)), right = Floats(load<Ints>(from) & ~0xFFFF);
}

// Panels of output columns, one after another. A panel of floats is [depth, PANEL]. A quantized one is a run of blocks,
// each a row of scales and then rows of 32-bit words, where a word holds 4 or 8 of one column's levels.
// Each panel is split over two planes, since a core reads two streams of memory faster than one: floats into their even
// and odd rows, and quantized rows into their halves.
class Weights {
 public:
  enum Format { FP32, FP16, BF16, INT8, INT4 };

  const int64_t depth, columns, block;
  const bool gated;  // then each panel has columns of the first half beside the same columns of the second
  Format format;

  template <class Source>  // a Node, or whatever else has its `integer` and `setting`
  explicit Weights(const Source& node)
      : depth(node.integer("depth")), columns(node.integer("columns")), block(node.integer("block")),
        gated(node.integer("gated")) {
    require(depth > 0 && depth % 16 == 0 && depth < 1 << 24 && columns > 0 && columns < 1 << 24 &&
                !(gated && columns % 32),
            "a matrix has a shape that no kernel takes");
    const int64_t type = node.integer("type");
    require(type == FLOAT || type == FLOAT16 || type == BFLOAT16, "a matrix has a type that no kernel takes");
    type == FLOAT ? read<float>(node) : type == FLOAT16 ? read<Float16>(node) : read<BFloat16>(node);
  }

  // One copy for all of a session's nodes that read the same matrix, as a tied embedding and its head do.
  static std::shared_ptr<const Weights> shared(const Node& node) {
    static std::mutex mutex;
    static std::map<std::string, std::weak_ptr<const Weights>> held;
    std::string key = node.setting("twostroke.session");
    for (const char* name : {"offset", "type", "depth", "columns", "block", "gated"})
      key += " " + std::to_string(node.integer(name));
    if (node.integer("block"))
      key += " " + std::to_string(node.integer("bits")) + " " + std::to_string(node.integer("scales_offset"));
    else
      key += " " + std::to_string(node.integer("by_column"));

    std::unique_lock lock(mutex);
    if (const auto found = held[key].lock()) return found;
    lock.unlock();  // other sessions may load meanwhile
    const auto made = std::make_shared<const Weights>(node);
    lock.lock();
    for (auto each = held.begin(); each != held.end();) each = each->second.expired() ? held.erase(each) : ++each;
    held[key] = made;
    return made;
  }

  int64_t panels() const { return divide_up(columns, PANEL); }
  int64_t panel_bytes() const { return panel_bytes_; }  // in each plane
  int64_t plane_bytes() const { return panels() * panel_bytes_; }
  const char* panel(int64_t index) const { return packed_.as<char>() + index * panel_bytes_; }

  // The first column of that half of a panel.
  int64_t column(int64_t panel, int half) const {
    return gated ? panel * LANES + half * columns / 2 : panel * PANEL + half * LANES;
  }

  // How many of its lanes have a column.
  int lanes(int64_t panel, int half) const { return std::clamp<int64_t>(columns - column(panel, half), 0, LANES); }

 private:
  template <class Stored, class Source>
  void read(const Source& node) {
    const std::string file = node.setting("twostroke.weights");
    if (block) return read_quantized<Stored>(node, file);
    const Mapping mapping(file, node.integer("offset"), depth * columns * sizeof(Stored));
    const Stored* values = mapping.as<Stored>();
    const bool by_column = node.integer("by_column");
    // Most checkpoints have 16 bits. Holding such values in 16 again halves what a step reads, and changes no answer.
    if constexpr (std::is_same_v<Stored, float>) {
      const auto as_bf16 = [](Floats x) { return Floats(Ints(x) & ~0xFFFF); };
      const auto as_fp16 = [](Floats x) { return WIDE(cvtph_ps)(WIDE(cvtps_ph)(x, 0)); };
      if (all_survive(values, as_bf16))
        return pack(BF16, values, by_column, [](float x) { return BFloat16{uint16_t(load<uint32_t>(&x) >> 16)}; });
      if (all_survive(values, as_fp16))
        return pack(FP16, values, by_column, [](float x) { return Float16{uint16_t(_cvtss_sh(x, 0))}; });
    }
    const Format same = std::is_same_v<Stored, float> ? FP32 : std::is_same_v<Stored, Float16> ? FP16 : BF16;
    pack(same, values, by_column, [](Stored x) { return x; });
  }

  template <class Round>
  bool all_survive(const float* values, Round round) const {
    for (const float* end = values + depth * columns; values < end; values += depth) {
      Ints changed = {};
      for (int64_t i = 0; i < depth; i += LANES) changed |= Ints(round(load(values + i))) ^ load<Ints>(values + i);
      if (total(changed != 0)) return false;
    }
    return true;
  }

  template <class Stored, class Convert>
  void pack(Format as, const Stored* values, bool by_column, Convert convert) {
    using Packed = decltype(convert(*values));
    constexpr int STEP = std::is_same_v<Packed, BFloat16> ? 2 : 1;  // see `unpack`
    fill(as, depth / 2 * PANEL * sizeof(Packed), [&](char* panel, int half, int64_t first, int count) {
      Packed* start = reinterpret_cast<Packed*>(panel) + half * (STEP == 2 ? 1 : LANES);
      const int64_t plane = plane_bytes() / sizeof(Packed);
      const int64_t across = by_column ? depth : 1, down = by_column ? 1 : columns;
      for (int64_t k = 0; k < depth; ++k) {
        Packed* __restrict to = start + k % 2 * plane + k / 2 * PANEL;
        const Stored* from = values + first * across + k * down;
        if (count == LANES && !by_column) {  // as below, but the compiler can use vectors
          UNROLL for (int i = 0; i < LANES; ++i) to[i * STEP] = convert(from[i]);
        } else {
          for (int i = 0; i < count; ++i) to[i * STEP] = convert(from[i * across]);
        }
      }
    });
  }

  // From MatMulNBits' tensors: [columns, blocks, bytes] levels and [columns, blocks] scales.
  template <class Scale, class Source>
  void read_quantized(const Source& node, const std::string& file) {
    const int64_t bits = node.integer("bits");
    require((bits == 4 || bits == 8) && (block == 32 || block == 64) && depth % block == 0,
            "a matrix has blocks that no kernel takes");
    const int64_t blocks = depth / block, words = block * bits / 32;
    const Mapping levels(file, node.integer("offset"), columns * blocks * words * 4);
    const Mapping scales(file, node.integer("scales_offset"), columns * blocks * sizeof(Scale));
    const auto place = [&](char* panel, int half, int64_t first, int count) {
      for (int64_t index = 0; index < blocks; ++index) {
        uint32_t* to = reinterpret_cast<uint32_t*>(panel + half * plane_bytes()) + index * (1 + words) * LANES;
        Scale gathered[LANES] = {};
        for (int i = 0; i < count; ++i) {
          const int64_t from = (first + i) * blocks + index;
          gathered[i] = scales.as<Scale>()[from];
          for (int word = 0; word < words; ++word)
            to[(1 + word) * LANES + i] = levels.as<uint32_t>()[from * words + word];
        }
        store(reinterpret_cast<float*>(to), widen(gathered));
      }
    };
    fill(bits == 8 ? INT8 : INT4, blocks * (1 + words) * sizeof(Floats), place);
  }

  template <class Place>
  void fill(Format as, int64_t panel_bytes, const Place& place) {
    format = as, panel_bytes_ = panel_bytes, packed_ = Mapping(2 * plane_bytes());
    for (int64_t index = 0; index < panels(); ++index)
      for (int half : {0, 1})
        place(packed_.as<char>() + index * panel_bytes, half, column(index, half), lanes(index, half));
  }

  Mapping packed_;
  int64_t panel_bytes_;
};
