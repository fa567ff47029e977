#include "onnxruntime/known_answers.h"

#include <fcntl.h>
#include <miniz.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <span>
#include <sstream>

#include "errors.h"
#include "json.h"
#include "onnxruntime/session.h"

namespace twostroke {
namespace {

constexpr int TIME_LIMIT = 20;  // seconds for the tests, which take less than one
constexpr int THREADS = 3;

// How the lines of the child's log begin.
const std::string TESTING = "testing ";
const std::string FAILED = "failed: ";
const std::string PASSED = "passed";

struct Tensor {
  ONNXTensorElementDataType type;
  std::vector<int64_t> shape;
  std::string bytes;

  std::span<const float> floats() const { return {reinterpret_cast<const float*>(bytes.data()), bytes.size() / 4}; }
};

// As `compare` in harness.py. An expected NaN marks memory that must be left as it was.
void compare(std::span<const float> found, std::span<const float> expected, double tolerance, bool is_relative) {
  if (found.size() != expected.size()) fail("it gave ", found.size(), " numbers for ", expected.size());
  float largest = 0;
  for (const float value : expected) largest = std::fmax(largest, std::abs(value));
  for (size_t index = 0; index < found.size(); ++index) {
    if (std::isnan(expected[index])) {
      if (!std::isnan(found[index])) fail("it wrote to memory that it was not given");
      continue;
    }
    const double scale = is_relative ? std::abs(expected[index]) : largest;
    const double error = std::abs(double{found[index]} - expected[index]) / scale;
    if (!(error <= tolerance)) fail("its answer is wrong by ", error, " of the scale");  // so that NaN fails
  }
}

// A fault ends the child at once, whatever the program that forked it would do about one.
void prepare_child() {
  sigset_t faults;
  sigemptyset(&faults);
  for (const int fault : {SIGALRM, SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV}) {
    std::signal(fault, SIG_DFL);
    sigaddset(&faults, fault);
  }
  sigprocmask(SIG_UNBLOCK, &faults, nullptr);
  const rlimit none = {0, 0};
  setrlimit(RLIMIT_CORE, &none);
  alarm(TIME_LIMIT);
}

void write_line(int pipe, const std::string& line) { dprintf(pipe, "%s\n", line.c_str()); }

std::string read_to_end(int pipe) {
  std::string text;
  char buffer[4096];
  for (;;) {
    const ssize_t count = read(pipe, buffer, sizeof(buffer));
    if (count > 0) {
      text.append(buffer, count);
    } else if (count == 0 || errno != EINTR) {
      return text;
    }
  }
}

[[noreturn]] void refuse_to_test(int error) {
  fail("the CPU kernels cannot be tested, since no process can be started for that: ", std::strerror(error), ".");
}

std::string describe_ending(int status) {
  if (!WIFSIGNALED(status)) return "it ended the process";
  if (WTERMSIG(status) == SIGALRM) return join("it did not finish in ", TIME_LIMIT, " seconds");
  return join("it crashed: ", strsignal(WTERMSIG(status)));
}

}  // namespace

class KnownAnswers::Recording {
 public:
  Recording(std::string_view cases, std::string_view compressed) : fields_(Json::parse(cases)) {
    mz_ulong size = fields_.at("size");
    data_.resize(size);
    const auto* source = reinterpret_cast<const unsigned char*>(compressed.data());
    if (mz_uncompress(reinterpret_cast<unsigned char*>(data_.data()), &size, source, compressed.size()) != MZ_OK) {
      fail("the kernels' known answers cannot be unpacked. Build them again.");
    }
  }

  // For the child. Nothing may unwind into its copy of the caller, or run the caller's exit handlers.
  [[noreturn]] void test_and_exit(const std::string& library, int log) const noexcept {
    prepare_child();
    try {
      for (const Json& each : fields_.at("cases")) {
        write_line(log, TESTING + each.at("test").get<std::string>());
        replay_case(library, each);
      }
      write_line(log, PASSED);
    } catch (const std::exception& error) {
      write_line(log, FAILED + first_line(error));
    }
    _exit(0);
  }

 private:
  std::string_view bytes_at(const Json& place) const {
    return std::string_view(data_).substr(place.at("offset"), place.at("size"));
  }

  Tensor tensor(const Json& fields) const {
    Tensor tensor{fields.at("type"), fields.at("shape"), std::string(bytes_at(fields.at("data")))};
    if (tensor.bytes.size() != bytes_in(tensor.shape, tensor.type)) fail("a recorded tensor has the wrong size");
    return tensor;
  }

  void replay_case(const std::string& library, const Json& recorded) const {
    Ort::SessionOptions options = session_options(THREADS);
    register_kernels(options, {library, memory_file(bytes_at(recorded.at("weights")))}, THREADS);
    Ort::Session session = open_session(bytes_at(recorded.at("model")), options);
    const std::vector<std::string> input_names = session.GetInputNames();
    const std::string output_name = session.GetOutputNames().at(0);

    // Steps that name the same input see what the earlier ones wrote there.
    std::vector<Tensor> inputs;
    for (const Json& fields : recorded.at("inputs")) inputs.push_back(tensor(fields));
    const double tolerance = recorded.at("tolerance");

    for (const Json& step : recorded.at("steps")) {
      Ort::IoBinding binding(session);
      for (size_t position = 0; position < input_names.size(); ++position) {
        const Tensor& input = inputs.at(step.at("inputs").at(position));
        binding.BindInput(input_names[position].c_str(), tensor_at(input.bytes.data(), input.shape, input.type));
      }
      binding.BindOutput(output_name.c_str(), Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault));
      session.Run(Ort::RunOptions(), binding);

      const Ort::Value found = std::move(binding.GetOutputValues().at(0));
      const Tensor expected = tensor(step.at("expected"));
      if (found.GetTensorTypeAndShapeInfo().GetShape() != expected.shape) fail("it gave the wrong shape");
      const std::span values(found.GetTensorData<float>(), expected.floats().size());
      compare(values, expected.floats(), tolerance, recorded.at("is_relative"));
    }
    for (const Json& state : recorded.at("states")) {
      const Tensor found = rows_of(inputs.at(state.at("input")), state.at("rows"));
      compare(found.floats(), tensor(state.at("expected")).floats(), tolerance, false);
    }
  }

  static Tensor rows_of(const Tensor& whole, const std::vector<int64_t>& rows) {
    const size_t row_bytes = whole.bytes.size() / whole.shape.at(0);
    Tensor part{whole.type, whole.shape, ""};
    part.shape[0] = rows.size();
    for (const int64_t row : rows) part.bytes.append(whole.bytes, row * row_bytes, row_bytes);
    return part;
  }

  const Json fields_;
  std::string data_;
};

KnownAnswers::KnownAnswers(std::string_view cases, std::string_view compressed_tensors) try
    : recording_(std::make_unique<Recording>(cases, compressed_tensors)) {
} catch (const Json::exception& error) {
  fail("the kernels' known answers cannot be read: ", summary(error), ". Build them again.");
}

KnownAnswers::~KnownAnswers() = default;

std::optional<std::string> KnownAnswers::find_fault(const std::string& library) const {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) refuse_to_test(errno);
  const auto [reading, writing] = ends;
  const pid_t child = fork();
  if (child == 0) recording_->test_and_exit(library, writing);
  const int fork_error = errno;
  close(writing);
  std::istringstream lines(read_to_end(reading));
  close(reading);
  if (child < 0) refuse_to_test(fork_error);

  // The verdict is in the log, since a program that ignores SIGCHLD gets no status.
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  std::string test = "starting";
  std::string outcome = describe_ending(status);
  for (std::string line; std::getline(lines, line);) {
    if (line == PASSED) return std::nullopt;
    if (line.starts_with(TESTING)) test = line.substr(TESTING.size());
    if (line.starts_with(FAILED)) outcome = line.substr(FAILED.size());
  }
  return join("failed its test of ", test, " (", outcome, ")");
}

}  // namespace twostroke
