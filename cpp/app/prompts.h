// Reads the prompts that the command line is given.
#pragma once

#include "arguments.h"

std::vector<twostroke::Prompt> read_prompts(const Arguments& arguments);
