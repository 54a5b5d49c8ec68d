#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "common/unique_fd.h"

struct nghttp2_session;

namespace rdmad::session {

struct Http2Request {
  std::vector<std::pair<std::string, std::string>> headers;
  std::string body;
};

struct Http2Response {
  std::map<std::string, std::string> fields;  // Both headers and trailers.
  std::string body;
};

// One request, and as much of its response as has arrived.
struct Http2Stream {
  Http2Request request;
  Http2Response response;
  bool ended = false;
  absl::Status failure;  // Set if the stream was reset or the connection was lost.

  // For Http2Session's use only.
  int32_t id = 0;
  size_t sent_bytes = 0;
};

// The client's end of an HTTP/2 connection, on a non-blocking socket. It never waits, has no
// threads and shares no state with other sessions. Not thread-safe.
class Http2Session {
 public:
  // Sends the preface at once, because a server gives up on a client that stays silent.
  explicit Http2Session(UniqueFd socket);
  Http2Session(const Http2Session&) = delete;
  Http2Session& operator=(const Http2Session&) = delete;
  ~Http2Session();

  // Starts a request. `stream` must not move until it has ended or been cancelled.
  void Begin(Http2Stream& stream);

  // Resets the stream and forgets it. Does nothing if the stream has ended.
  void Cancel(Http2Stream& stream);

  // Reads what has arrived, and answers pings and settings. Call it when the socket is readable.
  void Receive();

  // Call it when the socket is writable, if there is unsent output.
  void Send();

  int socket() const { return socket_.get(); }
  bool has_unsent_output() const { return !output_.empty(); }

  // True once the connection is gone. Every stream has then ended, and new ones end at once.
  bool closed() const { return !failure_.ok(); }

 private:
  struct Callbacks;
  struct Delete {
    void operator()(nghttp2_session* session) const;
  };

  absl::Status Open();
  absl::Status GatherOutput();
  Http2Stream* Find(int32_t id);
  void Close(absl::Status cause);

  const UniqueFd socket_;
  std::unique_ptr<nghttp2_session, Delete> session_;
  std::map<int32_t, Http2Stream*> streams_;  // The streams that have not ended, by ID.
  std::vector<uint8_t> input_;
  std::string output_;
  absl::Status failure_;
};

}  // namespace rdmad::session
