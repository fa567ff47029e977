// Libraries that are opened when a tensorrt bundle is, so that the program starts on a machine that has none of them.
#pragma once

#include <dlfcn.h>

#include <string>

#include "errors.h"

namespace twostroke::tensorrt {

// It is never closed: CUDA's libraries leave threads and exit handlers behind.
class SharedLibrary {
 public:
  // `name` is what errors call it, and `remedy` ends them.
  SharedLibrary(const std::string& path, std::string name, std::string remedy)
      : name_(std::move(name)), remedy_(std::move(remedy)), handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (!handle_) fail("cannot load ", name_, " (", dlerror(), "). ", remedy_);
  }

  void* find(const char* symbol) const {
    void* const address = dlsym(handle_, symbol);
    if (!address) fail(name_, " has no ", symbol, ". ", remedy_);
    return address;
  }

 private:
  const std::string name_;
  const std::string remedy_;
  void* const handle_;
};

}  // namespace twostroke::tensorrt

// A library's function, with the type of its declaration. cuda.h renames some with macros, which are expanded first.
#define FUNCTION_IN(library, function) reinterpret_cast<decltype(&::function)>((library).find(QUOTED(function)))
#define QUOTED(text) #text
