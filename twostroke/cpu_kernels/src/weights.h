// A matrix, read from the weights file and laid out in the order in which a product reads it.
#pragma once

#include <algorithm>
#include <array>

#include "node.h"
#include "source.h"
#include "twelve_bits.h"

// Where a matrix lies in the weights file, and in what form.
struct StoredMatrix {
  int64_t type;  // of its values, or of their scales if it is quantized
  int64_t depth, columns, offset;
  bool gated = false;
  bool by_column = true;                           // whether it is stored as [columns, depth]
  int64_t block = 0, bits = 0, scales_offset = 0;  // all 0 unless it is quantized

  static StoredMatrix of(const Node& node) {
    StoredMatrix matrix = {node.integer("type"), node.integer("depth"), node.integer("columns"),
                           node.integer("offset")};
    matrix.gated = node.integer("gated");
    matrix.block = node.integer("block");
    if (matrix.block) {
      matrix.bits = node.integer("bits");
      matrix.scales_offset = node.integer("scales_offset");
    } else {
      matrix.by_column = node.integer("by_column");
    }
    return matrix;
  }

  std::string key() const {
    const int64_t numbers[] = {type, depth, columns, offset, gated, by_column, block, bits, scales_offset};
    std::string text;
    for (int64_t number : numbers) text += " " + std::to_string(number);
    return text;
  }
};

// Panels of output columns, one after another. A panel of floats is [depth, PANEL]. A quantized one is a run of blocks,
// each a row of scales and then rows of 32-bit words, where a word holds 4 or 8 of one column's levels.
// Each panel is split over two planes, since a core reads two streams of memory faster than one: floats into their even
// and odd rows, 12-bit ones into their even and odd groups of rows, and quantized rows into their halves.
class Weights {
 public:
  enum Format { FP32, FP16, BF16, BF16_IN_12, INT8, INT4 };

  const int64_t depth, columns, block;
  const bool gated;  // then each panel has columns of the first half beside the same columns of the second
  Format format;

  Weights(const StoredMatrix& matrix, Session& session)
      : depth(matrix.depth), columns(matrix.columns), block(matrix.block), gated(matrix.gated), session_(session) {
    require(depth > 0 && depth % 16 == 0 && depth < 1 << 24 && columns > 0 && columns < 1 << 24 &&
                !(gated && columns % 32),
            "a matrix has a shape that no kernel takes");
    switch (matrix.type) {
      case FLOAT: read<float>(matrix); break;
      case FLOAT16: read<Float16>(matrix); break;
      case BFLOAT16: read<BFloat16>(matrix); break;
      default: throw std::runtime_error("a matrix has a type that no kernel takes");
    }
  }

  // One copy for all of a session's nodes that read the same matrix, as a tied embedding and its head do.
  static std::shared_ptr<const Weights> of(const Node& node) {
    const StoredMatrix matrix = StoredMatrix::of(node);
    return shared<const Weights>(node.setting("twostroke.session") + matrix.key(),
                                 [&] { return std::make_shared<const Weights>(matrix, *node.session()); });
  }

  int64_t blocks() const { return block == 64 ? depth / 64 : depth / 32; }  // a division by a variable is slow
  int64_t panels() const { return divide_up(columns, PANEL); }
  int64_t panel_bytes() const { return panel_bytes_; }  // in each plane
  int64_t plane_bytes() const { return panels() * panel_bytes_; }
  char* panel(int64_t index, int plane = 0) const { return packed_.get() + (plane * panels() + index) * panel_bytes_; }
  Layout layout() const { return {panel(0), int32_t(panels()), int32_t(panel_bytes_)}; }

  // The first column of that half of a panel.
  int64_t column(int64_t panel, int half) const {
    return gated ? panel * LANES + half * columns / 2 : panel * PANEL + half * LANES;
  }

  // How many of its lanes have a column.
  int lanes(int64_t panel, int half) const { return std::clamp<int64_t>(columns - column(panel, half), 0, LANES); }

  const TwelveBits& code() const { return code_; }
  const TwelveBits::Exception* exceptions(int64_t panel) const { return &exceptions_[first_exceptions_[panel]]; }

 private:
  static constexpr int64_t PANELS_ABREAST = 16;  // so that a stored row is read in long runs

  template <class Stored>
  void read(const StoredMatrix& matrix) {
    if (!block) return pack_floats(Source<Stored>(session_, matrix.offset, depth, columns, matrix.by_column));

    // MatMulNBits' tensors: [columns, blocks, bytes] levels, here moved as 32-bit words, and [columns, blocks] scales.
    const int64_t bits = matrix.bits;
    require((bits == 4 || bits == 8) && (block == 32 || block == 64) && depth % block == 0,
            "a matrix has blocks that no kernel takes");
    const Source<float> levels(session_, matrix.offset, depth * bits / 32, columns, true);
    const Source<Stored> scales(session_, matrix.scales_offset, depth / block, columns, true);
    const int64_t words = block * bits / 32;
    allocate(bits == 8 ? INT8 : INT4, scales.depth * (1 + words) * sizeof(Floats));
    session_.pool.parallel(2 * panels(), [&](int64_t index) {
      const int half = index / panels();
      Floats* rows = reinterpret_cast<Floats*>(panel(index % panels(), half));
      const int64_t first = column(index % panels(), half);
      each_row(scales, first, [&](int64_t k, Floats row) INLINED { rows[k * (1 + words)] = row; });
      const int shift = __builtin_ctzll(words);
      each_row(levels, first, [&](int64_t k, Floats row) INLINED { rows[1 + k + (k >> shift)] = row; });
    });
  }

  template <class Stored, class Use>
  static void each_row(const Source<Stored>& source, int64_t column, const Use& use) {
    for (int64_t k = 0; k < source.depth; k += LANES) {
      Square square;
      source.read(k, column, square);
      for (int i = 0; i < std::min<int64_t>(LANES, source.depth - k); ++i) use(k + i, square[i]);
    }
  }

  // In the fewest bits that hold every value. That is less for a step to read, and changes no answer.
  template <class Stored>
  void pack_floats(const Source<Stored>& source) {
    const auto as_bf16 = [](Floats x) { return Floats(Ints(x) & ~0xFFFF); };
    const auto as_fp16 = [](Floats x) { return WIDE(cvtph_ps)(WIDE(cvtps_ph)(x, 0)); };
    if (std::is_same_v<Stored, BFloat16> || all_survive(source, as_bf16)) {
      code_ = TwelveBits(source.values(), depth * columns);
      if (code_.pays()) return pack_in_12_bits(source);
      return pack_rows<BFloat16>(BF16, source, [](const Pair& pair) { return join_halves(pair); });
    }
    if (std::is_same_v<Stored, Float16> || all_survive(source, as_fp16))
      return pack_rows<Float16>(FP16, source, [](const Pair& pair) {
        struct Row { HalfRegister left, right; };
        return Row{WIDE(cvtps_ph)(pair[0], 0), WIDE(cvtps_ph)(pair[1], 0)};
      });
    pack_rows<float>(FP32, source, [](const Pair& pair) { return std::array<Floats, 2>{pair[0], pair[1]}; });
  }

  template <class Stored, class Round>
  bool all_survive(const Source<Stored>& source, Round round) const {
    std::atomic<bool> survive = true;
    session_.pool.parallel(columns, [&](int64_t row) {
      if (!survive) return;
      Ints changed = {};
      for (int64_t i = 0; i < depth; i += LANES) {
        const Floats values = widen(source.values() + row * depth + i);
        changed |= Ints(round(values)) ^ Ints(values);
      }
      if (total(changed != 0)) survive = false;
    });
    return survive;
  }

  template <class Packed, class Stored, class Convert>
  void pack_rows(Format as, const Source<Stored>& source, Convert convert) {
    constexpr int64_t ROW_BYTES = PANEL * sizeof(Packed);
    allocate(as, depth / 2 * ROW_BYTES);
    each_square(source, [&](int64_t index, int64_t k, const Square& left, const Square& right) INLINED {
      UNROLL for (int i = 0; i < LANES; ++i) {
        const auto row = convert({left[i], right[i]});
        std::memcpy(panel(index, i % 2) + (k + i) / 2 * ROW_BYTES, &row, ROW_BYTES);
      }
    });
  }

  template <class Stored>
  void pack_in_12_bits(const Source<Stored>& source) {
    using Group = TwelveBits::Group;
    allocate(BF16_IN_12, depth / Group::ROWS / 2 * sizeof(Group));
    std::vector<std::vector<TwelveBits::Exception>> by_panel(panels());
    each_square(source, [&](int64_t index, int64_t k, const Square& left, const Square& right) INLINED {
      for (int first = 0; first < LANES; first += Group::ROWS) {
        Ints rows[Group::ROWS];
        UNROLL for (int i = 0; i < Group::ROWS; ++i) rows[i] = join_halves({left[first + i], right[first + i]});
        const int32_t group = (k + first) / Group::ROWS;
        reinterpret_cast<Group*>(panel(index, group % 2))[group / 2] = code_.encode(rows, group, by_panel[index]);
      }
    });
    for (const auto& exceptions : by_panel) {
      first_exceptions_.push_back(exceptions_.size());
      exceptions_.insert(exceptions_.end(), exceptions.begin(), exceptions.end());
      exceptions_.emplace_back();
    }
  }

  // Calls use(panel, k, left, right) with both halves of rows k and on. One thread has all of a panel, in order.
  template <class Stored, class Use>
  void each_square(const Source<Stored>& source, const Use& use) const {
    const int64_t abreast = source.by_column ? 1 : std::min(PANELS_ABREAST, divide_up(panels(), session_.pool.count()));
    session_.pool.parallel(divide_up(panels(), abreast), [&](int64_t task) {
      const int64_t end = std::min(panels(), (task + 1) * abreast);
      for (int64_t k = 0; k < depth; k += LANES)
        for (int64_t index = task * abreast; index < end; ++index) {
          Square halves[2];
          for (int half : {0, 1}) source.read(k, column(index, half), halves[half]);
          use(index, k, halves[0], halves[1]);
        }
    });
  }

  void allocate(Format as, int64_t panel_bytes) {
    format = as;
    panel_bytes_ = panel_bytes;
    packed_ = session_.memory.allocate(2 * plane_bytes());
  }

  Session& session_;
  Memory packed_;
  int64_t panel_bytes_;
  TwelveBits code_;
  std::vector<TwelveBits::Exception> exceptions_;  // each panel's, and then one that ends them
  std::vector<int64_t> first_exceptions_;          // by panel
};
