#pragma once

#include <algorithm>
#include <bit>
#include <functional>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"

namespace rdmad::inline actor {

template <typename T>
using Result = std::conditional_t<std::is_void_v<T>, absl::Status, absl::StatusOr<T>>;

// A one-shot callback that carries an answer back to the asker. It runs exactly once: if a Reply is
// destroyed unanswered, as when the actor that holds it stops, the asker gets an error instead of
// waiting for ever (BOUNDED). Any thread may use it.
template <typename T>
class Reply {
 public:
  using Callback = absl::AnyInvocable<void(Result<T>) &&>;

  // A reply that nobody waits for.
  Reply() = default;

  // The asker keeps `interest` alive for as long as it wants the answer.
  explicit Reply(Callback callback, std::optional<std::weak_ptr<const void>> interest = {})
      : callback_(std::move(callback)), interest_(std::move(interest)) {}

  Reply(Reply&& other) noexcept { *this = std::move(other); }
  Reply& operator=(Reply&& other) noexcept {
    Drop();
    callback_ = std::exchange(other.callback_, nullptr);
    interest_ = std::move(other.interest_);
    return *this;
  }
  ~Reply() { Drop(); }

  // Does nothing if this has been answered already.
  void operator()(Result<T> result) {
    if (pending()) std::exchange(callback_, nullptr)(std::move(result));
  }

  bool pending() const { return callback_ != nullptr; }

  // True once the asker has stopped waiting, so that work done only for it can stop too.
  bool abandoned() const { return pending() && interest_.has_value() && interest_->expired(); }

  const std::optional<std::weak_ptr<const void>>& interest() const { return interest_; }

  // Returns a reply that passes errors on to this one, and values through `convert`.
  template <typename U, typename Convert>
  Reply<U> From(Convert convert) && {
    auto interest = interest_;
    return Reply<U>(
        [self = std::move(*this), convert = std::move(convert)](Result<U> result) mutable {
          self(result.ok() ? Result<T>(convert(*std::move(result))) : Result<T>(result.status()));
        },
        std::move(interest));
  }

 private:
  void Drop() {
    if (pending()) (*this)(absl::UnavailableError("the daemon dropped the request; try again"));
  }

  Callback callback_;
  std::optional<std::weak_ptr<const void>> interest_;
};

// Adds `waiter` to a waiting list. Whenever the list's size is a power of two, abandoned waiters
// are dropped first. So the list stays within about twice the number of live waiters, however long
// they wait (BOUNDED).
template <typename List, typename ReplyOf = std::identity>
void Enlist(List& list, typename List::value_type waiter, ReplyOf reply_of = {}) {
  if (std::has_single_bit(list.size())) {
    const auto has_gone = [&](const auto& other) {
      return std::invoke(reply_of, other).abandoned();
    };
    list.erase(std::remove_if(list.begin(), list.end(), has_gone), list.end());
  }
  list.push_back(std::move(waiter));
}

// Returns `count` replies, which any threads may answer. Once every one is answered or destroyed,
// `all` gets their values in order, or else the error with the lowest index.
template <typename T>
std::vector<Reply<T>> Gather(size_t count, Reply<std::vector<T>> all) {
  struct State {
    std::vector<Result<T>> results;
    Reply<std::vector<T>> all;
    ~State() {
      std::vector<T> values;
      for (Result<T>& result : results) {
        if (!result.ok()) {
          all(result.status());
          return;
        }
        values.push_back(*std::move(result));
      }
      all(std::move(values));
    }
  };
  const auto state = std::make_shared<State>();
  state->results.resize(count);
  state->all = std::move(all);
  std::vector<Reply<T>> replies;
  replies.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    replies.emplace_back([state, i](Result<T> result) { state->results[i] = std::move(result); });
  }
  return replies;
}

}  // namespace rdmad::inline actor
