#include "backend.h"

#include "errors.h"

std::unique_ptr<twostroke::Backend> twostroke::open_onnxruntime(const Bundle&, const LoadOptions&) {
  fail("this build cannot run a cpu bundle.");
}
