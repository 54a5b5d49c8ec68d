#pragma once

#include <memory>

#include "daemon/pull/dependencies.h"
#include "daemon/pull/version_search.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::pull {

// Answers a client's Describe: finds the version, and puts the documents that list its tensors
// and its metadata where the client can download them.
class DescribeJob final : public Activity {
 public:
  DescribeJob(const Dependencies& deps, const VersionQuery& query,
              Reply<v1::DescribeResponse> done);

 private:
  void ListContents();
  void OnError(const absl::Status& error) override;

  const Dependencies& deps_;
  const std::string subject_;
  const std::string log_subject_;
  Reply<v1::DescribeResponse> done_;
  VersionSearch search_;
  FoundVersion found_;
  v1::DescribeResponse response_;
  Timer deadline_;
};

}  // namespace rdmad::pull
