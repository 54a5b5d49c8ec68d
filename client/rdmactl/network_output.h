#pragma once

// Devices, routes and findings, as JSON and as text.

#include <string>

#include "client/rdmactl/commands.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::ctl {

using Device = v1::ListDevicesResponse::Device;

Json AsJson(const v1::Finding& finding);
Json AsJson(const v1::Rail& rail);
Json AsJson(const v1::Route& route);
Json AsJson(const Device& device);

template <typename Message>
Json AsJson(const google::protobuf::RepeatedPtrField<Message>& messages) {
  Json list = Json::array();
  for (const Message& message : messages) list.push_back(AsJson(message));
  return list;
}

std::string FormatDevices(const v1::ListDevicesResponse& response);

// Formats the RDMA ports' fabric settings, and where each came from. Empty if there are none.
std::string FormatSettings(const v1::ListDevicesResponse& response);

// Groups findings by code, with their subjects, consequence and fix. Formats the worst first.
class FindingList {
 public:
  void Add(const std::string& subject, const google::protobuf::RepeatedPtrField<v1::Finding>& seen);
  void Add(const std::string& subject, const v1::Finding& finding);
  bool Has(const std::string& code) const;
  std::string Format() const;

 private:
  struct Kind {
    v1::Finding first;
    std::vector<std::pair<std::string, std::vector<std::string>>> subjects_by_message;
  };

  std::vector<Kind> kinds_;
};

// For each transport, a table with our ports down the side and the peer's across the top.
std::string FormatMatrix(const v1::TestPeerResponse& response);

}  // namespace rdmad::ctl
