#include "client/session/http2_session.h"

#include <nghttp2/nghttp2.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>

#include "absl/cleanup/cleanup.h"
#include "common/status.h"

namespace rdmad::session {
namespace {

// How much one system call reads or writes: a sizeable fraction of a socket's buffer.
constexpr size_t kSocketBatchBytes = 64 * size_t{1024};

absl::Status CheckNghttp2(ssize_t result) {
  if (result >= 0) return absl::OkStatus();
  return Unavailable("HTTP/2: %s", nghttp2_strerror(static_cast<int>(result)));
}

nghttp2_nv ToField(std::string& name, std::string& value) {
  return {reinterpret_cast<uint8_t*>(name.data()), reinterpret_cast<uint8_t*>(value.data()),
          name.size(), value.size(), NGHTTP2_NV_FLAG_NONE};
}

absl::string_view AsChars(const uint8_t* bytes, size_t size) {
  return {reinterpret_cast<const char*>(bytes), size};
}

}  // namespace

// nghttp2's callbacks. nghttp2 may still name a cancelled stream, so each looks the stream up by
// ID.
struct Http2Session::Callbacks {
  static Http2Session& Of(void* self) { return *static_cast<Http2Session*>(self); }

  static ssize_t ReadBody(nghttp2_session* /*session*/, int32_t id, uint8_t* into, size_t room,
                          uint32_t* flags, nghttp2_data_source* /*source*/, void* self) {
    Http2Stream* stream = Of(self).Find(id);
    if (stream == nullptr) return NGHTTP2_ERR_TEMPORAL_CALLBACK_FAILURE;
    const std::string& body = stream->request.body;
    const size_t copied = body.copy(reinterpret_cast<char*>(into), room, stream->sent_bytes);
    stream->sent_bytes += copied;
    if (stream->sent_bytes == body.size()) *flags |= NGHTTP2_DATA_FLAG_EOF;
    return static_cast<ssize_t>(copied);
  }

  static int OnField(nghttp2_session* /*session*/, const nghttp2_frame* frame, const uint8_t* name,
                     size_t name_size, const uint8_t* value, size_t value_size, uint8_t /*flags*/,
                     void* self) {
    if (Http2Stream* stream = Of(self).Find(frame->hd.stream_id)) {
      stream->response.fields.emplace(AsChars(name, name_size), AsChars(value, value_size));
    }
    return 0;
  }

  static int OnData(nghttp2_session* /*session*/, uint8_t /*flags*/, int32_t id,
                    const uint8_t* data, size_t size, void* self) {
    if (Http2Stream* stream = Of(self).Find(id)) {
      stream->response.body.append(reinterpret_cast<const char*>(data), size);
    }
    return 0;
  }

  static int OnEnd(nghttp2_session* /*session*/, int32_t id, uint32_t error, void* self) {
    Http2Stream* stream = Of(self).Find(id);
    if (stream == nullptr) return 0;
    stream->ended = true;
    if (error != NGHTTP2_NO_ERROR) {
      stream->failure = Unavailable("the call was reset with %s", nghttp2_http2_strerror(error));
    }
    Of(self).streams_.erase(id);
    return 0;
  }
};

void Http2Session::Delete::operator()(nghttp2_session* session) const {
  nghttp2_session_del(session);
}

Http2Session::Http2Session(UniqueFd socket)
    : socket_(std::move(socket)), input_(kSocketBatchBytes) {
  if (absl::Status opened = Open(); !opened.ok()) Close(std::move(opened));
  Send();
}

Http2Session::~Http2Session() = default;

absl::Status Http2Session::Open() {
  nghttp2_session_callbacks* callbacks = nullptr;
  RDMAD_RETURN_IF_ERROR(CheckNghttp2(nghttp2_session_callbacks_new(&callbacks)));
  const absl::Cleanup delete_callbacks = [callbacks] { nghttp2_session_callbacks_del(callbacks); };
  nghttp2_session_callbacks_set_on_header_callback(callbacks, Callbacks::OnField);
  nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks, Callbacks::OnData);
  nghttp2_session_callbacks_set_on_stream_close_callback(callbacks, Callbacks::OnEnd);

  nghttp2_option* options = nullptr;
  RDMAD_RETURN_IF_ERROR(CheckNghttp2(nghttp2_option_new(&options)));
  const absl::Cleanup delete_options = [options] { nghttp2_option_del(options); };
  // Turn off HTTP's validation. It rejects a field that ends in a space, as gRPC's error text may.
  nghttp2_option_set_no_http_messaging(options, 1);

  nghttp2_session* session = nullptr;
  RDMAD_RETURN_IF_ERROR(
      CheckNghttp2(nghttp2_session_client_new2(&session, callbacks, this, options)));
  session_.reset(session);

  // Each response has a caller waiting for all of it, so flow control would only add pauses.
  const std::array<nghttp2_settings_entry, 2> settings = {
      {{NGHTTP2_SETTINGS_ENABLE_PUSH, 0},
       {NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, NGHTTP2_MAX_WINDOW_SIZE}}};
  RDMAD_RETURN_IF_ERROR(CheckNghttp2(
      nghttp2_submit_settings(session, NGHTTP2_FLAG_NONE, settings.data(), settings.size())));
  return CheckNghttp2(nghttp2_session_set_local_window_size(
      session, NGHTTP2_FLAG_NONE, /*stream_id=*/0, NGHTTP2_MAX_WINDOW_SIZE));
}

void Http2Session::Begin(Http2Stream& stream) {
  stream.failure = failure_;
  if (!closed()) {
    std::vector<nghttp2_nv> fields;
    fields.reserve(stream.request.headers.size());
    for (auto& [name, value] : stream.request.headers) fields.push_back(ToField(name, value));
    const nghttp2_data_provider body = {.source = {}, .read_callback = Callbacks::ReadBody};
    stream.id = nghttp2_submit_request(session_.get(), /*pri_spec=*/nullptr, fields.data(),
                                       fields.size(), &body, /*stream_user_data=*/nullptr);
    stream.failure = CheckNghttp2(stream.id);
  }
  stream.ended = !stream.failure.ok();
  if (stream.ended) return;
  streams_[stream.id] = &stream;
  Send();
}

void Http2Session::Cancel(Http2Stream& stream) {
  if (streams_.erase(stream.id) == 0) return;
  absl::Status reset = CheckNghttp2(
      nghttp2_submit_rst_stream(session_.get(), NGHTTP2_FLAG_NONE, stream.id, NGHTTP2_CANCEL));
  if (!reset.ok()) Close(std::move(reset));
  Send();
}

void Http2Session::Receive() {
  while (!closed()) {
    const ssize_t got = recv(socket_.get(), input_.data(), input_.size(), 0);
    if (got == 0) return Close(Unavailable("it closed its socket"));
    if (got < 0 && errno == EINTR) continue;
    if (got < 0 && errno == EAGAIN) break;
    if (got < 0) return Close(ErrnoError(errno, "recv"));
    const auto size = static_cast<size_t>(got);
    absl::Status taken =
        CheckNghttp2(nghttp2_session_mem_recv(session_.get(), input_.data(), size));
    if (!taken.ok()) return Close(std::move(taken));
    if (size < input_.size()) break;
  }
  Send();
  // After a GOAWAY from either side, nghttp2 lets the streams that were accepted end first.
  if (!closed() && nghttp2_session_want_read(session_.get()) == 0) {
    Close(Unavailable("it ended the HTTP/2 session"));
  }
}

void Http2Session::Send() {
  while (!closed()) {
    if (absl::Status gathered = GatherOutput(); !gathered.ok()) return Close(std::move(gathered));
    if (output_.empty()) return;
    const ssize_t sent = send(socket_.get(), output_.data(), output_.size(), MSG_NOSIGNAL);
    if (sent >= 0) {
      output_.erase(0, static_cast<size_t>(sent));
    } else if (errno == EAGAIN) {
      return;
    } else if (errno == EPIPE) {
      // The server's last answers may still be unread. Receive reads them, then closes.
      output_.clear();
    } else if (errno != EINTR) {
      return Close(ErrnoError(errno, "send"));
    }
  }
}

// Batches nghttp2's frames, because a write for each frame would wake the server each time.
absl::Status Http2Session::GatherOutput() {
  while (output_.size() < kSocketBatchBytes) {
    const uint8_t* frame = nullptr;
    const ssize_t size = nghttp2_session_mem_send(session_.get(), &frame);
    if (size <= 0) return CheckNghttp2(size);
    output_.append(reinterpret_cast<const char*>(frame), static_cast<size_t>(size));
  }
  return absl::OkStatus();
}

Http2Stream* Http2Session::Find(int32_t id) {
  const auto found = streams_.find(id);
  return found == streams_.end() ? nullptr : found->second;
}

void Http2Session::Close(absl::Status cause) {
  failure_ = std::move(cause);
  output_.clear();
  shutdown(socket_.get(), SHUT_RDWR);  // Tells the server, and wakes whoever polls the socket.
  for (const auto& [id, stream] : std::exchange(streams_, {})) {
    stream->ended = true;
    stream->failure = failure_;
  }
}

}  // namespace rdmad::session
