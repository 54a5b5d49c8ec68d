#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/parts/versions.h"
#include "daemon/serve/dependencies.h"
#include "daemon/serve/outbox.h"
#include "daemon/serve/supply.h"

namespace rdmad::serve {

// The source's end of a stream: one try by one reader at a list of pieces, over some rails. It
// answers each of the reader's calls with whatever has become ready. In a steady step, one answer
// offers everything.
class Stream final : public Activity {
 public:
  // What a node's streams share. It must outlive them.
  struct Shared {
    SlotPools slots;
    engine::Throttle throttle;
    uint64_t sent_bytes = 0;
  };

  // `open` must have passed CheckOpen. `lease` covers its parts, or is null to take a new lease.
  // The stream offers nothing until Serve is called.
  Stream(const Dependencies& deps, Shared& shared, std::string reader, wire::Read::Open open,
         parts::LeaseRef lease);

  void Serve(const wire::Read& request, Reply<wire::Offers> reply);

  // For reports. A relay knows the model and the version only once it has found its copies.
  const ModelKey& model() const { return model_; }
  uint64_t version() const { return version_; }
  uint64_t sent_bytes() const;

 private:
  // What the stream needs of other actors before it can look for its pieces.
  struct Opening {
    wire::Read::Open request;
    Ports ports;
    std::vector<parts::PartRef> base_parts;
    std::vector<engine::PieceTableRef> copies;
    std::vector<engine::PieceTableRef> base_copies;
    int unanswered = 0;
  };

  template <typename T>
  Reply<T> Await(T& answer);
  void FindPorts();
  void FindOrders();
  void Start(uint64_t ticket, Orders orders);
  void CountProgress(const wire::Read& request);
  void TellIfReadable(Reply<wire::Offers> reply);
  void Recheck(const wire::Read& request, Reply<wire::Offers> reply);
  void TellOfDamage(const absl::Status& damage, wire::Offers& answer) const;
  void Poll();
  void Collect();
  void OnNoNews();
  void Answer();
  void OnError(const absl::Status& error) override;

  const Dependencies& deps_;
  Shared& shared_;
  const std::string reader_;
  const std::vector<wire::Read::End> ends_;
  std::vector<uint64_t> sent_bytes_;  // By rail, as the reader has reported.
  ModelKey model_;
  uint64_t version_ = 0;
  parts::LeaseRef lease_;

  std::optional<Opening> opening_;
  std::optional<Supply> supply_;
  std::optional<Outbox> outbox_;

  wire::Offers news_;  // What the next answer carries besides offers.
  absl::Status error_;
  Reply<wire::Offers> waiter_;
  Timer patience_;
  absl::Duration stuck_for_;

  // Used while a relay waits for pieces.
  wire::Offers::Wait wait_ = wire::Offers::NONE;
  absl::Time polled_at_ = absl::InfinitePast();
  absl::Duration poll_interval_;
  bool poll_due_ = false;
  Timer poll_;
};

}  // namespace rdmad::serve
