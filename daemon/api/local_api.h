#pragma once

// The methods of rdmad.v1.Daemon, apart from gRPC. Each validates its request and posts it to the
// actor that serves it. All are thread-safe.

#include "daemon/actor/reply.h"
#include "daemon/api/node_handle.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::api {

void Serve(const NodeHandle& node, v1::UploadRequest request, Reply<v1::UploadResponse> reply);
void Serve(const NodeHandle& node, v1::DownloadRequest request, Reply<v1::DownloadResponse> reply);

void Serve(const NodeHandle& node, const v1::BeginPushRequest& request,
           Reply<v1::BeginPushResponse> reply);
void Serve(const NodeHandle& node, v1::ShareMaximaRequest request,
           Reply<v1::ShareMaximaResponse> reply);
void Serve(const NodeHandle& node, const v1::WaitMaximaRequest& request,
           Reply<v1::WaitMaximaResponse> reply);
void Serve(const NodeHandle& node, v1::EndPushRequest request, Reply<v1::EndPushResponse> reply);
void Serve(const NodeHandle& node, const v1::WaitCommitRequest& request,
           Reply<v1::WaitCommitResponse> reply);

void Serve(const NodeHandle& node, const v1::StageRequest& request, Reply<v1::StageResponse> reply);
void Serve(const NodeHandle& node, const v1::WaitStagedRequest& request,
           Reply<v1::WaitStagedResponse> reply);
void Serve(const NodeHandle& node, const v1::ReleaseRequest& request,
           Reply<v1::ReleaseResponse> reply);

void Serve(const NodeHandle& node, const v1::SubscribeRequest& request,
           Reply<v1::SubscribeResponse> reply);
void Serve(const NodeHandle& node, const v1::NextUpdateRequest& request,
           Reply<v1::NextUpdateResponse> reply);

void Serve(const NodeHandle& node, const v1::DescribeRequest& request,
           Reply<v1::DescribeResponse> reply);
void Serve(const NodeHandle& node, const v1::DigestRequest& request,
           Reply<v1::DigestResponse> reply);
void Serve(const NodeHandle& node, const v1::ListVersionsRequest& request,
           Reply<v1::ListVersionsResponse> reply);
void Serve(const NodeHandle& node, const v1::RemoveRequest& request,
           Reply<v1::RemoveResponse> reply);
void Serve(const NodeHandle& node, const v1::PinRequest& request, Reply<v1::PinResponse> reply);

void Serve(const NodeHandle& node, const v1::ListReadersRequest& request,
           Reply<v1::ListReadersResponse> reply);
void Serve(const NodeHandle& node, const v1::WaitInstalledRequest& request,
           Reply<v1::WaitInstalledResponse> reply);
void Serve(const NodeHandle& node, const v1::LeaveRequest& request, Reply<v1::LeaveResponse> reply);

void Serve(const NodeHandle& node, const v1::GetStatusRequest& request,
           Reply<v1::GetStatusResponse> reply);
void Serve(const NodeHandle& node, const v1::GetTimelineRequest& request,
           Reply<v1::GetTimelineResponse> reply);
void Serve(const NodeHandle& node, const v1::ListDevicesRequest& request,
           Reply<v1::ListDevicesResponse> reply);
void Serve(const NodeHandle& node, const v1::ListPeersRequest& request,
           Reply<v1::ListPeersResponse> reply);
void Serve(const NodeHandle& node, const v1::TestPeerRequest& request,
           Reply<v1::TestPeerResponse> reply);
void Serve(const NodeHandle& node, const v1::TestGpusRequest& request,
           Reply<v1::TestGpusResponse> reply);
void Serve(const NodeHandle& node, const v1::TrimRequest& request, Reply<v1::TrimResponse> reply);

}  // namespace rdmad::api
