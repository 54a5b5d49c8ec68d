#pragma once

#include <gtest/gtest.h>

#include <initializer_list>
#include <stdexcept>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/match.h"

namespace rdmad::test {

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// For `EXPECT_TRUE(Succeeds(result))`, which prints the error if there is one.
template <typename Result>
testing::AssertionResult Succeeds(const Result& result) {
  if (StatusOf(result).ok()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << StatusOf(result);
}

// An error of that code, whose message has every one of `phrases`.
template <typename Result>
testing::AssertionResult Fails(const Result& result, absl::StatusCode code,
                               std::initializer_list<std::string> phrases = {}) {
  const absl::Status status = StatusOf(result);
  bool matches = status.code() == code;
  for (const std::string& phrase : phrases)
    matches = matches && absl::StrContains(status.message(), phrase);
  return (matches ? testing::AssertionSuccess() : testing::AssertionFailure()) << status;
}

// The value of a step that the test relies on. An error throws, which fails the test.
template <typename T>
T Must(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(result.status().ToString());
  return *std::move(result);
}

using Code = absl::StatusCode;

}  // namespace rdmad::test
