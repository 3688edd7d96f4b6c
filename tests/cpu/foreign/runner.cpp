// Runs the kernels of one library for tests/cpu/conftest.py, when Python cannot load that build itself.
// Each call gets heap blocks of exactly the sizes due, so AddressSanitizer sees any stray access.
#include <dlfcn.h>

#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "../../../csrc/params.h"

using namespace natten;

namespace {

[[noreturn]] void fail(const char* reason) {
  std::fprintf(stderr, "runner: %s\n", reason);
  std::exit(1);
}

void receive(void* to, size_t bytes) {
  if (std::fread(to, 1, bytes, stdin) != bytes) fail("a call was cut short");
}

template <typename Function>
Function* find(void* library, const std::string& name) {
  void* symbol = dlsym(library, ("natten_" + name).c_str());
  return symbol ? reinterpret_cast<Function*>(symbol) : (fail(dlerror()), nullptr);
}

// The params, then each storage's address in the caller, size and bytes. The bytes go back afterwards.
void serve(void* library, const std::string& kernel, int64_t storages) {
  const bool fused = kernel == "forward" || kernel == "backward";
  const size_t first_view = fused ? offsetof(ForwardParams, query) : offsetof(UnfusedParams, per_query);
  std::vector<char> params(!fused                ? sizeof(UnfusedParams)
                           : kernel == "forward" ? sizeof(ForwardParams)
                                                 : sizeof(BackwardParams));
  receive(params.data(), params.size());
  const std::vector<char> sent = params;
  std::vector<std::vector<char>> memories(storages);
  for (std::vector<char>& memory : memories) {
    uintptr_t address, bytes, pointer;
    receive(&address, sizeof address);
    receive(&bytes, sizeof bytes);
    memory.resize(bytes);
    receive(memory.data(), bytes);
    for (size_t view = first_view; view < params.size(); view += sizeof(View)) {
      std::memcpy(&pointer, &sent[view], sizeof pointer);
      if (pointer - address < bytes) reinterpret_cast<View&>(params[view]).data = &memory[pointer - address];
    }
  }
  // All ones is a NaN, which shows in the results if uninitialised scratch memory is used.
  std::vector<char> workspace(find<int64_t(void*)>(library, kernel + "_workspace")(params.data()),
                              char(0xff));
  reinterpret_cast<Launch&>(params[0]).workspace = workspace.data();
  if (const char* reason = find<const char*(void*)>(library, kernel)(params.data())) fail(reason);
  for (const std::vector<char>& memory : memories) std::fwrite(memory.data(), 1, memory.size(), stdout);
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 2) fail("give the path of a library");
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) fail(dlerror());
  std::puts(find<const char*()>(library, "cpu_instruction_set")());
  struct {
    char kernel[16];
    int64_t storages;
  } call;
  while (std::fflush(stdout), std::fread(&call, sizeof call, 1, stdin) == 1)
    serve(library, call.kernel, call.storages);
}
