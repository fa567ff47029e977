#include <launch.cuh>

#include "twostroke.h"

const char* twostroke_error(int code) {
    using namespace twostroke;
    switch (code) {
        case 0: return "no error";
        case kBadType: return "the data type must be fp32, fp16 or bf16";
        case kBadHeadSize: return "the head size must be 32, 64, 80, 96, 128 or 256";
        case kBadShape: return "a count is out of range, or the heads are not a multiple of the K/V heads";
        case kBadPointer: return "a pointer is null or misaligned";
        case kBadOption: return "the scale must be positive, the window and the softcap at least 0, and all finite";
        default: return runtime_error(code);
    }
}
