// The plugins as a library that registers them when it is opened, for trtexec, Polygraphy and others' C++ programs.
#include <dlfcn.h>

#include "cpp/plugin.h"

namespace {

using namespace twostroke::plugins;

class StandardError final : public ILogger {
    void log(Severity, const char* message) noexcept override { std::fprintf(stderr, "%s\n", message); }
};

int copy(void* to, const void* from, size_t bytes, cudaStream_t stream) {
    return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}

// trtexec's --staticPlugins and Polygraphy's --plugins only open the library. Python loads TensorRT privately, so it is
// looked for by name: first among the libraries that are loaded, then among those that are installed.
__attribute__((constructor)) void register_plugins() {
    static StandardError logger;
    static Creators creators(linked_kernels(copy), logger);
    for (const int mode : {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW}) {
        bool found = false;
        for (const char* name : {"libnvinfer.so.11", "libnvinfer.so.10", "libnvinfer_lean.so.11",
                                 "libnvinfer_lean.so.10", "libtensorrt_rtx.so.1"}) {
            void* library = dlopen(name, mode);
            void* entry = library ? dlsym(library, "getPluginRegistry") : nullptr;
            if (!entry) continue;
            // A registry refuses only the plugins that it has already, from their Python twins.
            creators.register_with(*reinterpret_cast<IPluginRegistry* (*)()>(entry)());
            found = true;
        }
        if (found) return;
    }
    std::fprintf(stderr, "%s: no TensorRT library was found. Put its folder on LD_LIBRARY_PATH.\n", kNamespace);
}

}  // namespace
