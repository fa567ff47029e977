// What all of a session's nodes have in common.
#pragma once

#include "memory.h"
#include "shared.h"
#include "threads.h"

struct Session {
  const std::string weights_file;
  Threads pool;
  PackedMemory memory;

  Session(std::string weights_file, int threads) : weights_file(std::move(weights_file)), pool(threads) {}
};
