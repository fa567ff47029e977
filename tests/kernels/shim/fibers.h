#pragma once

namespace shim {

// Waits for the warp's 32 lanes. The last to come runs `instruction` on all their operands, by lane.
void in_lockstep(void (*instruction)(void* const* operands), void* operands);

}  // namespace shim
