#pragma once

// No byte of a simulated weight exists. A range of memory has a stamp in place of its contents and
// of their checksum, and copies carry it along. So a piece that is read too early, too late or from
// the wrong place still fails its check.

#include <cstdint>

#include "transports/segment.h"

namespace rdmad::test {

// What a range has until something is copied to it.
uint64_t FirstStampOf(uint64_t segment, uint64_t offset_bytes, uint64_t size_bytes);

uint64_t StampOf(const Slice& slice);
void SetStamp(const Slice& slice, uint64_t stamp);

// One that no other range has.
uint64_t NewStamp();

// As if all memory had been overwritten.
void ForgetStamps();

}  // namespace rdmad::test
