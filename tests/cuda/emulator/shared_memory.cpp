#include "shared_memory.h"

#include <cstring>
#include <memory>
#include <vector>

namespace emulator::shared {
namespace {

constexpr int kPoison = 0xff;  // NaN in every floating-point format

// Whose turn a word is: a thread's, a whole warp's, or everybody's.
constexpr uint32_t kWarpBase = 1024, kMany = 2048;

struct Word {
  uint32_t write_epoch, writer, read_epoch, reader;
  bool in_flight;
};

struct Copy {
  uint32_t offset, bytes;
  char value[16];
  Site site;
};

std::unique_ptr<char[]> memory;  // of the exact size, for AddressSanitizer
std::vector<Word> words;
std::vector<Copy> pending[128];
uint32_t epoch;

void require(bool condition, const char* race, Site site) {
  if (!condition && settings.detect_races) fault(std::string("shared memory race: ") + race, site);
}

template <typename Visit>
void for_each_word(uint32_t offset, uint32_t bytes, Site site, Visit visit) {
  if (offset % bytes != 0) fault("misaligned shared address", site);
  if (uint64_t{offset} + bytes > 4 * words.size()) fault("shared address past the block's allocation", site);
  for (uint32_t word = offset / 4; word < (offset + bytes) / 4; ++word) visit(words[word]);
}

void read(uint32_t reader, void* value, uint32_t offset, uint32_t bytes, Site site) {
  for_each_word(offset, bytes, site, [&](Word& word) {
    require(!word.in_flight, "read of a copy that was not waited for", site);
    require(word.write_epoch != 0, "read of a word that nothing wrote", site);
    require(word.write_epoch != epoch || word.writer == reader, "no barrier since another thread's write",
            site);
    word.reader = word.read_epoch == epoch && word.reader != reader ? kMany : reader;
    word.read_epoch = epoch;
  });
  std::memcpy(value, pointer(offset), bytes);
}

void claim(uint32_t offset, uint32_t bytes, bool in_flight, Site site) {
  for_each_word(offset, bytes, site, [&](Word& word) {
    const bool own_read = word.reader == current_thread || word.reader == kWarpBase + current_thread / 32;
    require(!word.in_flight, "write over a copy that was not waited for", site);
    require(word.read_epoch != epoch || own_read, "no barrier since another thread's read", site);
    require(word.write_epoch != epoch || word.writer == current_thread, "two threads write one word", site);
    word.write_epoch = epoch;
    word.writer = current_thread;
    word.in_flight = in_flight;
  });
}

}  // namespace

void start_block(size_t bytes) {
  memory.reset(new char[bytes]);
  std::memset(memory.get(), kPoison, bytes);
  words.assign(bytes / 4, {});
  for (auto& copies : pending) copies.clear();
  epoch = 1;
}

void pass_barrier() { ++epoch; }

char* pointer(uint32_t offset) { return memory.get() + offset; }

void load(void* value, uint32_t offset, uint32_t bytes, Site site) {
  read(current_thread, value, offset, bytes, site);
}

void load_for_warp(void* value, uint32_t offset, uint32_t bytes, Site site) {
  read(kWarpBase + current_thread / 32, value, offset, bytes, site);
}

void store(uint32_t offset, const void* value, uint32_t bytes, Site site) {
  claim(offset, bytes, false, site);
  std::memcpy(pointer(offset), value, bytes);
}

void start_copy(uint32_t offset, const void* value, uint32_t bytes, Site site) {
  claim(offset, bytes, true, site);
  std::memset(pointer(offset), kPoison, bytes);
  std::memcpy(pending[current_thread].emplace_back(Copy{offset, bytes, {}, site}).value, value, bytes);
}

void finish_copies() {
  for (const Copy& copy : pending[current_thread]) {
    for_each_word(copy.offset, copy.bytes, copy.site, [](Word& word) {
      word.in_flight = false;
      word.write_epoch = epoch;
    });
    std::memcpy(pointer(copy.offset), copy.value, copy.bytes);
  }
  pending[current_thread].clear();
}

void check_no_copies_pending() {
  for (const Copy& copy : pending[current_thread]) require(false, "a copy outlives its thread", copy.site);
}

}  // namespace emulator::shared
