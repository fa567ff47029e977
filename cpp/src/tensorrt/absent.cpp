// Takes the backend's place in a build without TensorRT.
#include "backend.h"
#include "errors.h"

std::unique_ptr<twostroke::Backend> twostroke::open_tensorrt(const Bundle&, const LoadOptions&, int) {
  fail("this is a tensorrt bundle, and this build has no TensorRT. Build it with `make cpp TENSORRT_ROOT=DIR`, ",
       "or export the model with --target cpu.");
}
