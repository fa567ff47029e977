// choose LOGITS TEMPERATURE TOP_K TOP_P MIN_P DRAWS prints the token of each counter, for a file of float32 logits.
#include <cstdio>
#include <cstring>

#include "files.h"
#include "sampling.h"

int main(int, char** argv) {
  const std::string bytes = twostroke::File(argv[1], "").read();
  twostroke::Choice choice;
  choice.temperature = std::stod(argv[2]);
  choice.top_k = std::stoi(argv[3]);
  choice.top_p = std::stod(argv[4]);
  choice.min_p = std::stod(argv[5]);
  std::vector<float> logits(bytes.size() / sizeof(float));
  for (; choice.counter < std::stoi(argv[6]); ++choice.counter) {
    std::memcpy(logits.data(), bytes.data(), bytes.size());
    std::printf("%d\n", twostroke::choose(logits, choice));
  }
}
