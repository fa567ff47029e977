#include "onnxruntime/tied_head.h"

#include <cstdint>
#include <map>
#include <set>
#include <string_view>
#include <vector>

namespace twostroke {
namespace {

// Protobuf's wire format, and the few fields of onnx.proto that are needed.
enum WireType { VARINT = 0, FIXED64 = 1, SIZED = 2, FIXED32 = 5 };
constexpr int MODEL_GRAPH = 7;
constexpr int GRAPH_NODE = 1, GRAPH_INITIALIZER = 5, GRAPH_INPUT = 11;
constexpr int NODE_INPUT = 1, NODE_OP_TYPE = 4;
constexpr int TENSOR_NAME = 8;
constexpr int VALUE_NAME = 1, VALUE_TYPE = 2, TYPE_TENSOR = 1, TENSOR_ELEMENT = 1, FLOAT = 1;

// These stop at the end of a damaged message, which onnxruntime then refuses.
std::string_view take(std::string_view& rest, uint64_t count) {
  const std::string_view taken = rest.substr(0, count);
  rest.remove_prefix(taken.size());
  return taken;
}

uint64_t take_varint(std::string_view& rest) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64 && !rest.empty(); shift += 7) {
    const uint8_t byte = take(rest, 1).front();
    value |= uint64_t{byte & 127u} << shift;
    if (byte < 128) break;
  }
  return value;
}

// The strings or messages that have that number.
std::vector<std::string_view> fields(std::string_view message, uint64_t number) {
  std::vector<std::string_view> found;
  while (!message.empty()) {
    const uint64_t key = take_varint(message);
    const int type = key % 8;
    if (type == VARINT) {
      take_varint(message);
    } else if (type == SIZED) {
      const std::string_view value = take(message, take_varint(message));
      if (key / 8 == number) found.push_back(value);
    } else {
      take(message, type == FIXED32 ? 4 : 8);
    }
  }
  return found;
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value > 127; value >>= 7) bytes += static_cast<char>(value | 128);
  return bytes + static_cast<char>(value);
}

std::string field(int number, std::string_view value) {
  return varint(number * 8 + SIZED) + varint(value.size()) + std::string(value);
}

std::string fp32_input(std::string_view name) {
  const std::string type = field(TYPE_TENSOR, varint(TENSOR_ELEMENT * 8 + VARINT) + varint(FLOAT));
  return field(GRAPH_INPUT, field(VALUE_NAME, name) + field(VALUE_TYPE, type));
}

}  // namespace

std::string with_tied_head_unpacked(std::string_view model) {
  const std::set<std::string_view> of_a_tied_head = {"Gather", "Gemm"};
  std::string inputs;
  for (const std::string_view graph : fields(model, MODEL_GRAPH)) {
    std::map<std::string_view, std::set<std::string_view>> readers;  // op types, by the name of what they read
    for (const std::string_view node : fields(graph, GRAPH_NODE)) {
      const std::vector<std::string_view> op_type = fields(node, NODE_OP_TYPE);
      for (const std::string_view name : fields(node, NODE_INPUT)) readers[name].insert(op_type.begin(), op_type.end());
    }
    for (const std::string_view tensor : fields(graph, GRAPH_INITIALIZER)) {
      for (const std::string_view name : fields(tensor, TENSOR_NAME)) {
        if (readers[name] == of_a_tied_head) inputs += fp32_input(name);
      }
    }
  }
  return std::string(model) + field(MODEL_GRAPH, inputs);  // two messages joined are read as one
}

}  // namespace twostroke
