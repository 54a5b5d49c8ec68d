#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "daemon/pull/copy_advertiser.h"
#include "daemon/pull/dependencies.h"
#include "daemon/pull/install_watch.h"
#include "daemon/pull/pin.h"
#include "daemon/pull/subscriber.h"

namespace rdmad::pull {

// The reader's side of a pull. Owns the stages, subscriptions and pins of this node's clients, and
// the fetched pieces that they share.
class PullService final : public Actor {
 public:
  explicit PullService(const Dependencies& deps);

  void OnSessionOpened(const SessionInfo& session) {
    sessions_[session.id].client = session.client;
  }
  void OnLeft(SessionId session);
  void OnSessionClosed(SessionId session);

  void BeginStage(SessionId session, VersionQuery query, const plan::ContentId& layout,
                  const std::string& gpu, Reply<v1::StageResponse> reply);
  void Wait(SessionId session, uint64_t stage, absl::Duration wait, bool on_host,
            Reply<v1::WaitStagedResponse> reply);
  void Release(SessionId session, uint64_t stage, std::optional<PullRequest::Install> install,
               bool keep, Reply<v1::ReleaseResponse> reply);
  void Subscribe(SessionId session, SubscriptionSpec spec, const plan::ContentId& layout,
                 Reply<v1::SubscribeResponse> reply);
  void NextUpdate(SessionId session, uint64_t subscription, absl::Duration wait,
                  Reply<v1::NextUpdateResponse> reply);
  void Describe(const VersionQuery& query, Reply<v1::DescribeResponse> reply);
  void Digest(const VersionQuery& query, const plan::ContentId& layout,
              Reply<v1::DigestResponse> reply);
  void BeginPin(SessionId session, const VersionQuery& query, Reply<v1::PinResponse> reply);
  void WaitInstalled(const InstallQuery& query, Reply<v1::WaitInstalledResponse> reply);

  // For peers that use this node as a relay.
  void FindCopies(catalog::VersionId version, Reply<std::vector<engine::PieceTableRef>> reply);
  void ListPieces(const wire::Process& from, const wire::ListPieces& request,
                  Reply<wire::Response> reply);

  void OnModelChanged(const catalog::ModelView& view);
  void OnMembersChanged(const catalog::MembersRef& members);
  void AnnounceAgain() { advertiser_.AnnounceAgain(); }
  void Drain() { receiver_.draining = true; }

  // Drops the copies that no reader is using. Memory has their segments back before the answer.
  void DropIdleCopies(Reply<void> reply);

  void ListEvictable(Reply<memory::EvictionCandidates> reply);
  void Report(Reply<metrics::StatusReport> reply);

 private:
  struct Subscription {
    ModelKey model;
    PullRequest::Reader reader;
    std::unique_ptr<Subscriber> subscriber;
  };
  struct Session {
    std::string client;
    std::map<uint64_t, std::unique_ptr<PullRequest>> stages;
    std::map<uint64_t, Subscription> subscriptions;
    std::map<uint64_t, std::unique_ptr<Pinning>> pins;
  };
  // A question about a version, which needs no session.
  struct Inquiry {
    std::function<bool()> abandoned;
    std::unique_ptr<Activity> job;
  };

  template <typename Job, typename Response, typename... Args>
  void StartInquiry(Reply<Response> reply, const Args&... args);
  void SweepInquiriesLater();

  // Returns the session, or an error if it may not open one more stage, subscription or pin.
  absl::StatusOr<Session*> Admit(SessionId session);
  Subscriber::NumberedStage StartStage(const PullRequest::Reader& reader, VersionQuery query);

  const Dependencies deps_;
  Receiver receiver_;
  CopyCache cache_;
  CopyAdvertiser advertiser_;
  uint64_t requests_started_ = 0;
  std::map<ModelKey, catalog::ModelView> views_;  // Of the models that have versions.
  std::map<ModelKey, Timer> just_described_;
  std::set<uint64_t> live_subscriptions_;
  std::set<uint64_t> live_pins_;
  std::map<SessionId, Session> sessions_;
  std::map<uint64_t, Inquiry> inquiries_;
  Timer inquiry_sweep_;
};

}  // namespace rdmad::pull
