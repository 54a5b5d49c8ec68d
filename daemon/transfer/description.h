#pragma once

#include <memory>

#include "daemon/transfer/version_search.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad {

// Answers a client's Describe: finds the version, and puts the documents that list its tensors
// and its metadata where the client can download them.
class Description final : public Activity {
 public:
  Description(const NodeContext& context, const VersionQuery& query,
              Reply<v1::DescribeResponse> done);

 private:
  void ListContents();
  void OnError(const absl::Status& error) override;

  const NodeContext& context_;
  const std::string subject_;
  const std::string log_subject_;
  Reply<v1::DescribeResponse> done_;
  VersionSearch search_;
  FoundVersion found_;
  v1::DescribeResponse response_;
  Timer deadline_;
};

}  // namespace rdmad
