// One head's part of a page of the KV cache, in its two formats.
//
// A page is made of 32-bit words. A word holds one fp32 number, or two 16-bit ones that a product adds together: two
// dimensions of a key, or one dimension of two neighbouring values. With P numbers to a word,
//   keys are   [size / P, PAGE] words, so that a vector has a key in each lane;
//   values are [PAGE / P, size] words, so that a vector has a dimension in each lane.
// A 16-bit page ends with an fp32 scale for each of its tokens.
#pragma once

#include <algorithm>

#include "simd.h"

constexpr int MAX_HEAD_SIZE = 256;
constexpr int PAGE = 16, BLOCK = 64;  // tokens. Attention reads a block of them at a time.
constexpr int BLOCK_PAGES = BLOCK / PAGE;

inline int page_end(int position) { return position / PAGE * PAGE + PAGE; }

using Word = float;  // whatever its bits mean

INLINE void prefetch_row(const float* row, int size) {
  for (int i = 0; i < size; i += 16) prefetch_to_l2(row + i);
}

struct Fp32Pages {
  static constexpr int PER_WORD = 1;
  static constexpr bool IS_SCALED = false;
  using Sums = Floats;

  static int64_t words(int size) { return PAGE * size; }
  static INLINE Sums add(Sums sums, Floats a, Floats b) { return fma(a, b, sums); }

  // Turns a query or a key into words, and returns its scale.
  static float encode(const float* row, int size, Word* out) {
    for (int i = 0; i < size; i += LANES) store(out + i, load(row + i));
    return 1;
  }

  static void write_value(const float* row, int size, int token, Word* page) { encode(row, size, page + token * size); }
};

// Integers with a scale for each row. They are as fine as fp16 and have fp32's range, and their products are exact and
// twice as fast. A row with a NaN or an infinity gets it as its scale, so that it reaches the answer.
struct Int16Pages {
  static constexpr int PER_WORD = 2;
  static constexpr bool IS_SCALED = true;
  static constexpr float TOP_LEVEL = 32767;
  static constexpr float NEGLIGIBLE = 1e-30f;  // less than this has no inverse to scale by, and counts as 0
  using Sums = Ints;

  static int64_t words(int size) { return scales_at(size) + PAGE; }
  static int64_t scales_at(int size) { return PAGE * size / PER_WORD; }

  // Not the intrinsic, around which GCC 12 copies every sum to another register and back.
  static INLINE Sums add(Sums sums, Floats a, Floats b) {
#if defined(__AVX512VNNI__)
    asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#elif defined(__AVXVNNI__)
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
#else
    sums += Ints(WIDE(madd_epi16)(Register(a), Register(b)));
    asm("" : "+v"(sums));  // or the compiler gathers many products before it adds them, and runs out of registers
#endif
    return sums;
  }

  // The levels' Euclidean length is at most 1.4 times the top level, so the product of any two rows fits in 32 bits.
  static float encode(const float* row, int size, Word* out) {
    float bound = peak(row, size);
    if (bound > NEGLIGIBLE) {
      Floats squares = {};
      for (int i = 0; i < size; i += LANES) {
        const Floats share = load(row + i) * (1 / bound);
        squares = fma(share, share, squares);
      }
      bound *= std::max(1.0f, std::sqrt(total(squares)) / 1.4f);
    }
    return round_row(row, size, bound, reinterpret_cast<int16_t*>(out));
  }

  static void write_value(const float* row, int size, int token, Word* page) {
    int16_t levels[MAX_HEAD_SIZE];
    page[scales_at(size) + token] = round_row(row, size, peak(row, size), levels);
    int16_t* const out = reinterpret_cast<int16_t*>(page + token / PER_WORD * size) + token % PER_WORD;
    for (int i = 0; i < size; ++i) out[i * PER_WORD] = levels[i];
  }

  static INLINE void store_levels(int16_t* out, Floats x) {
    const Register levels = WIDE(cvtps_epi32)(x);
#ifdef __AVX512BW__
    const HalfRegister narrow = _mm512_cvtsepi32_epi16(levels);
#else
    const HalfRegister narrow = _mm_packs_epi32(_mm256_castsi256_si128(levels), _mm256_extracti128_si256(levels, 1));
#endif
    std::memcpy(out, &narrow, sizeof narrow);
  }

 private:
  // `bound` becomes the top level. Returns the scale.
  static float round_row(const float* row, int size, float bound, int16_t* out) {
    const float factor = bound > NEGLIGIBLE ? TOP_LEVEL / bound : 0;
    for (int i = 0; i < size; i += LANES) store_levels(out + i, load(row + i) * factor);
    return std::isfinite(bound) ? bound / TOP_LEVEL : NAN;
  }
};

// Writes the keys of a page's tokens `from` to `to`. `read(token, scratch)` returns one, in `scratch` or elsewhere.
template <class Format, class Read>
void write_keys(Word* page, int size, int from, int to, const Read& read) {
  const int depth = size / Format::PER_WORD;
  alignas(64) Word rows[PAGE][MAX_HEAD_SIZE + LANES];
  for (int token = from; token < to; ++token) {
    alignas(64) float scratch[MAX_HEAD_SIZE];
    const float scale = Format::encode(read(token, scratch), size, rows[token]);
    if constexpr (Format::IS_SCALED) page[Format::scales_at(size) + token] = scale;
  }
  int done = 0;  // words of each key
  for (; to - from == PAGE && done + LANES <= depth; done += LANES)
    for (int token = 0; token < PAGE; token += LANES) {
      Floats square[LANES];
      UNROLL for (int i = 0; i < LANES; ++i) square[i] = load(rows[token + i] + done);
      transpose(square);
      UNROLL for (int i = 0; i < LANES; ++i) store(page + (done + i) * PAGE + token, square[i]);
    }
  for (int token = from; token < to; ++token)
    for (int i = done; i < depth; ++i) std::memcpy(page + i * PAGE + token, rows[token] + i, sizeof(Word));
}

// One head's pages for a block of keys. In place of a page that no query sees, it has any other.
struct KeyBlock {
  const Word *keys[BLOCK_PAGES], *values[BLOCK_PAGES];

  // Asks for those bytes of every page.
  INLINE void fetch(int64_t from, int64_t to) const {
    for (int64_t at = from; at < to; at += 64)
      UNROLL for (int i = 0; i < BLOCK_PAGES; ++i) {
        prefetch_to_l2(keys[i] + at / sizeof(Word));
        prefetch_to_l2(values[i] + at / sizeof(Word));
      }
  }
};

// One head of one sequence in the cache. `read` gives the block that starts at a key, and `locate` its addresses.
struct PagedKeys {
  static constexpr bool IS_FAR = true;  // whether its blocks are worth fetching ahead
  Word *keys, *values;  // in the pool's page 0
  int64_t page_stride;
  const int32_t* table;
  int first_page, last_page;  // of the table's, those that any query sees

  Word* keys_of(int page) const { return keys + table[page] * page_stride; }
  Word* values_of(int page) const { return values + table[page] * page_stride; }
  KeyBlock read(int key) const { return locate(key); }

  KeyBlock locate(int key) const {
    KeyBlock block;
    for (int i = 0; i < BLOCK_PAGES; ++i) {
      const int page = std::clamp(key / PAGE + i, first_page, last_page);
      block.keys[i] = keys_of(page);
      block.values[i] = values_of(page);
    }
    return block;
  }
};

// One head of one sequence that has no cache. Each block is copied into fp32 pages from where the projections left it.
class PackedKeys {
 public:
  static constexpr bool IS_FAR = false;

  PackedKeys(const float* keys, const float* values, int64_t stride, int size, int end)
      : keys_(keys), values_(values), stride_(stride), size_(size), end_(end) {}

  KeyBlock read(int key) {
    for (int token = key; token < std::min(key + BLOCK, end_); ++token) {
      prefetch_row(keys_ + token * stride_, size_);
      prefetch_row(values_ + token * stride_, size_);
    }
    for (int page = 0; page < BLOCK_PAGES && key < end_; ++page, key += PAGE) {
      const int count = std::min(end_ - key, PAGE);
      for (int token = 0; token < count; ++token)
        Fp32Pages::write_value(values_ + (key + token) * stride_, size_, token, page_of(1, page));
      // A whole page is the quickest to write, so the last key fills it.
      write_keys<Fp32Pages>(page_of(0, page), size_, 0, PAGE,
                            [&](int token, float*) { return keys_ + (key + std::min(token, count - 1)) * stride_; });
    }
    return locate(key);
  }

  KeyBlock locate(int) {
    KeyBlock block;
    for (int page = 0; page < BLOCK_PAGES; ++page) {
      block.keys[page] = page_of(0, page);
      block.values[page] = page_of(1, page);
    }
    return block;
  }

 private:
  Word* page_of(int kind, int page) { return pages_ + (kind * BLOCK_PAGES + page) * Fp32Pages::words(size_); }

  const float *const keys_, *const values_;
  const int64_t stride_;
  const int size_, end_;
  alignas(64) Word pages_[2 * BLOCK * MAX_HEAD_SIZE];
};
