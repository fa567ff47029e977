#include <launch.cuh>

#include "experts.cuh"
#include "recurrent.cuh"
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
        case kBadBank: return "there must be 1 to 4,096 experts, whose sizes are multiples of 8 and of the block";
        case kBadLevels: return "quantized weights must have 4 or 8 bits, and blocks of a power of two from 32 up";
        case kBadActivation: return "the activation must be a known one, with finite parameters and no negative limit";
        case kBadConvolution: return "a convolution's width and dilation must be positive, and span at most 2^30 tokens";
        case kBadKeySize: return "the gated delta rule's key size must be from 1 to 256";
        case kBadDecay: return "there must be one decay for each head, or one for each of its key channels";
        default: return runtime_error(code);
    }
}
