#include "text/codec.h"

twostroke::LoadedCodec twostroke::load_codec(const Bundle&) { return {nullptr, "this build has no tokenizer"}; }
