// Replays programs that tests/support/replay.py sends on standard input, where Python itself cannot run: under an
// emulator or a sanitizer. Every block of memory gets an allocation of its exact size, so an overrun is caught.
//
// usage: replay THREADS ISA, or replay --list. ISA may be "avx512bf16-emulated" or "avxvnni-emulated".
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "isa.h"
#include "program.h"

using namespace tokenloom;

void emulate_instructions();

namespace {

void receive(void* to, size_t bytes) {
  if (bytes && std::fread(to, 1, bytes, stdin) != bytes) std::exit(std::feof(stdin) ? 0 : 1);
}

template <class T = uint64_t>
T receive() {
  T value;
  receive(&value, sizeof value);
  return value;
}

std::string receive_text() {
  std::string text(receive(), '\0');
  receive(text.data(), text.size());
  return text;
}

struct Block {
  std::unique_ptr<uint8_t[]> data;
  size_t bytes;
  bool writable;
};

Args receive_args(const std::vector<Block>& blocks) {
  Args args;
  for (uint64_t fields = receive(); fields; --fields) {
    const std::string name = receive_text();
    switch (receive<char>()) {
      case 'i':
        args.set(name, receive<int64_t>());
        break;
      case 'f':
        args.set(name, receive<double>());
        break;
      case 's':
        args.set(name, receive_text());
        break;
      case 'm': {
        const Block& block = blocks.at(receive());
        const uint64_t offset = receive(), bytes = receive();
        args.set(name, Region{block.data.get() + offset, bytes, receive() != 0});
        break;
      }
      default: {
        std::vector<Args> list(receive());
        for (Args& item : list) item = receive_args(blocks);
        args.set(name, std::move(list));
      }
    }
  }
  return args;
}

// In: memory, operations and a step. Out: an error message or none, and the writable memory.
void replay(const std::shared_ptr<Pool>& pool, const Kernels& kernels) {
  std::vector<Block> blocks(receive());
  for (Block& block : blocks) {
    block.bytes = receive();
    block.writable = receive();
    block.data.reset(new uint8_t[block.bytes]);
    receive(block.data.get(), block.bytes);
  }
  const Args request = receive_args(blocks);
  std::vector<std::string> names(request.list("ops").size());
  for (std::string& name : names) name = receive_text();

  std::string error;
  try {
    Program program(pool, kernels);
    for (size_t i = 0; i < names.size(); ++i) program.add(names[i], request.list("ops")[i]);
    program.run(request.record("step"));
  } catch (const std::invalid_argument& refusal) {
    error = refusal.what();
  }
  const uint64_t length = error.size();
  std::fwrite(&length, sizeof length, 1, stdout);
  std::fwrite(error.data(), 1, length, stdout);
  for (const Block& block : blocks) {
    if (block.writable) std::fwrite(block.data.get(), 1, block.bytes, stdout);
  }
  std::fflush(stdout);
}

const Kernels& choose(const std::string& name) {
  for (const Isa& isa : instruction_sets()) {
    if (name != std::string(isa.name) + "-emulated") continue;
    emulate_instructions();
    return isa.kernels;
  }
  return kernels_for(name);
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 3) {
    for (const Isa& isa : instruction_sets()) {
      if (isa.supported) std::puts(isa.name);
    }
    return 0;
  }
  const auto pool = std::make_shared<Pool>(std::atoi(arguments[1]));
  const Kernels& kernels = choose(arguments[2]);
  for (int next; (next = std::getc(stdin)) != EOF;) {
    std::ungetc(next, stdin);
    replay(pool, kernels);
  }
}
