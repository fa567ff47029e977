// What the stand-in takes for an engine: an ONNX graph, with the profiles in its metadata. onnxruntime computes the
// standard nodes, and hands each of ours to its plugin's `enqueue`.
#pragma once

#include <NvInferRuntime.h>

#include <map>
#include <memory>
#include <string>
#include <vector>

namespace stand_in {

using Shape = std::vector<int64_t>;

struct Port {
  std::string name;
  bool is_input;
  nvinfer1::DataType type;
};

class Graph {
 public:
  // It throws if that is no graph, or a node has no creator.
  Graph(const void* content, size_t size, const std::vector<nvinfer1::IPluginCreatorV3One*>& creators);
  ~Graph();

  const std::vector<Port>& ports() const { return ports_; }
  Shape bound(int profile, const std::string& input, const char* which) const;  // "least" or "most". Empty if none.
  void run(const std::map<std::string, Shape>& shapes, const std::map<std::string, void*>& addresses, cudaStream_t);

 private:
  struct Session;
  std::unique_ptr<Session> session_;
  std::vector<Port> ports_;
};

}  // namespace stand_in
