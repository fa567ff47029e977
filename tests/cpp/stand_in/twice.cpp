// twice BUNDLE ENGINES: generates twice, each time on another thread than the one that loads and closes the model.
#include <iostream>
#include <thread>

#include "twostroke/twostroke.h"

int main(int, char** arguments) {
  twostroke::LoadOptions load;
  load.engines = arguments[2];
  twostroke::Model model(arguments[1], load);
  model = twostroke::Model(arguments[1], load);  // a reload: the old one closes while the new one is open
  twostroke::Options options;
  options.max_new_tokens = options.min_new_tokens = 4;
  const auto generate = [&] {
    try {
      const auto results = model.generate({twostroke::Tokens{5, 6}}, options);
      for (const twostroke::Token token : results.front().token_ids) std::cout << token << " ";
    } catch (const twostroke::Error& error) {
      std::cout << error.what();
    }
    std::cout << "\n";
  };
  std::thread(generate).join();
  std::thread(generate).join();
}
