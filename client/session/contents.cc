#include "client/session/contents.h"

#include <optional>

#include "common/status.h"
#include "common/text.h"

namespace rdmad::session {

absl::StatusOr<VersionContents> ReadContents(const v1::Contents& listed) {
  VersionContents contents;
  for (const v1::Tensor& tensor : listed.tensors()) {
    const std::optional<DType> dtype = ParseDType(tensor.dtype());
    if (!dtype) {
      return FailedPrecondition("tensor %s has dtype %s, which this client lacks; upgrade it",
                                Quote(tensor.name()), Quote(tensor.dtype()));
    }
    contents.tensors.push_back(
        {tensor.name(), *dtype, {tensor.shape().begin(), tensor.shape().end()}});
  }
  for (const v1::Alias& alias : listed.aliases()) contents.aliases[alias.name()] = alias.target();
  return contents;
}

}  // namespace rdmad::session
