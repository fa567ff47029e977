// library BUNDLE uses the public interface in the ways that the command line cannot. It removes the bundle.
#include <twostroke/twostroke.h>

#include <cassert>
#include <future>

using namespace twostroke;

namespace {

struct Cancelled {};

template <class Thrown, class Call>
bool throws(const Call& call) {
  try {
    call();
  } catch (const Thrown&) {
    return true;
  }
  return false;
}

}  // namespace

int main(int, char** argv) {
  const std::vector<Prompt> prompts = {"the quick fox", Tokens{5, 6, 7}};
  Options options;
  options.do_sample = true;
  options.seed = 3;
  options.min_new_tokens = 30;

  Model model(argv[1]);
  LoadOptions brief;
  brief.max_length = 8;
  Model short_model(argv[1], brief);
  std::filesystem::remove_all(argv[1]);

  std::vector<Result> streamed(prompts.size());
  const std::vector<Result> first = model.generate(prompts, options, [&](const Event& event) {
    Result& result = streamed.at(event.index);
    result.token_ids.push_back(event.token_id);
    result.text = result.text.value_or("") + event.text;
    assert(event.finish_reason.has_value() == (result.token_ids.size() == 30));
  });
  const auto is_first = [&](const std::vector<Result>& results) {
    return std::equal(first.begin(), first.end(), results.begin(), results.end(), [](const auto& a, const auto& b) {
      return a.token_ids == b.token_ids && a.text == b.text;
    });
  };
  assert(is_first(streamed));

  // It gives the same answers after a cancelled call and a refused one, from several threads, and once it has moved.
  assert(throws<Cancelled>([&] { model.generate({"other words"}, {}, [](const Event&) { throw Cancelled(); }); }));
  assert(throws<Error>([&] { model.generate({Tokens{-1}}); }));
  assert(throws<Error>([&] { model.generate(prompts, {}, [&](const Event&) { model.generate(prompts); }); }));
  auto other_thread = std::async(std::launch::async, [&] { return model.generate(prompts, options); });
  assert(is_first(model.generate(prompts, options)));
  assert(is_first(other_thread.get()));
  Model moved = std::move(model);
  assert(is_first(moved.generate(prompts, options)));
  assert(throws<Error>([&] { model.generate(prompts); }));

  assert(moved.generate({}).empty());
  assert(short_model.generate({Tokens{5, 6, 7}}).at(0).token_ids.size() == 5);
}
