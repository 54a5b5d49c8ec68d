#include "tests/doubles/efa_wire.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <list>
#include <random>
#include <set>
#include <span>

namespace rdmad::doubles::efa {
namespace {

// One sparse file holds what the processes on a wire share. Each device has a counter there, and
// then the owner of each queue pair, who keeps a lock on that entry.
constexpr off_t kEntriesOfDevice = 4096;

int Directory() {
  static const int fd = open((CurrentProfile()->wire + "/efa").c_str(),
                             O_RDWR | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR);
  return fd;
}

off_t EntryAt(const Ip& gid, off_t index) {
  return ((((gid[14] * 256) + gid[15]) * kEntriesOfDevice) + index) * off_t{sizeof(uint64_t)};
}

off_t OwnerAt(const Place& place) { return EntryAt(place.gid, 1 + place.queue_pair); }

uint64_t Load(off_t entry) {
  uint64_t value = 0;
  return pread(Directory(), &value, sizeof(value), entry) == sizeof(value) ? value : 0;
}

void Store(off_t entry, uint64_t value) {
  if (pwrite(Directory(), &value, sizeof(value), entry) != sizeof(value)) std::abort();
}

bool SetLock(off_t entry, int16_t type, int command = F_OFD_SETLK) {
  flock range = {.l_type = type, .l_whence = SEEK_SET, .l_start = entry, .l_len = 1};
  return fcntl(Directory(), command, &range) == 0;
}

std::set<Place>& Claimed() {  // A process's own locks do not keep it out.
  static auto* places = new std::set<Place>();
  return *places;
}

sockaddr_un SocketOf(uint64_t process) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  (CurrentProfile()->wire + "/efa-" + std::to_string(process))
      .copy(address.sun_path, sizeof(address.sun_path) - 1);
  return address;
}

struct Frame {
  uint64_t id = 0;
  uint64_t size_bytes = 0;  // Of what follows.
  Request request;
  Outcome outcome = Outcome::kDone;
};

// Requests go one way over a connection, and replies the other.
struct Connection {
  int fd = -1;
  uint64_t to_process = 0;  // Zero if the other end made it.
  std::string input;
  std::deque<std::string> output;
  size_t sent_bytes = 0;

  void Queue(Frame frame, std::string bytes) {
    frame.size_bytes = bytes.size();
    output.emplace_back(reinterpret_cast<const char*>(&frame), sizeof(frame));
    if (!bytes.empty()) output.push_back(std::move(bytes));
  }

  void Flush() {
    for (; !output.empty(); output.pop_front(), sent_bytes = 0) {
      const std::string_view rest = std::string_view(output.front()).substr(sent_bytes);
      sent_bytes += std::max<ssize_t>(0, send(fd, rest.data(), rest.size(), MSG_NOSIGNAL));
      if (sent_bytes < output.front().size()) return;
    }
  }
};

class Wire {
 public:
  using Job = std::function<void()>;
  using Done = std::function<void(std::optional<Reply>)>;

  static Wire& Get() {
    static auto* wire = new Wire();  // Its thread outlives static destructors.
    return *wire;
  }

  // Thread-safe. Jobs that are due together run in any order, as SRD delivers.
  void At(Clock::time_point time, Job job) {
    const std::scoped_lock lock(mutex_);
    jobs_.emplace(time - std::chrono::microseconds(dice_() % 100), std::move(job));
    eventfd_write(doorbell_, 1);
  }

  void Send(const Request& request, std::string bytes, Clock::duration patience, Done done) {
    Connection* connection = ConnectTo(Load(OwnerAt(request.to)));
    if (connection == nullptr) return done(Reply{Outcome::kNoSuchQueuePair});
    const uint64_t id = ++requests_sent_;
    waiting_[id] = {connection, Clock::now() + patience, std::move(done)};
    connection->Queue({.id = id, .request = request}, std::move(bytes));
  }

 private:
  struct Waiting {
    const Connection* connection = nullptr;
    Clock::time_point deadline;
    Done done;
  };

  static constexpr int kSocketType = SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC;
  static constexpr std::chrono::milliseconds kTick{100};

  Wire() {
    const sockaddr_un address = SocketOf(getpid());
    unlink(address.sun_path);
    if (bind(listener_, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0) {
      std::abort();
    }
    listen(listener_, SOMAXCONN);
    std::thread([this] {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_BLOCK, &all, nullptr);
      while (true) Turn();
    }).detach();
  }

  Connection* ConnectTo(uint64_t process) {
    if (process == 0) return nullptr;
    const auto known = std::ranges::find(connections_, process, &Connection::to_process);
    if (known != connections_.end()) return &*known;
    const int fd = socket(AF_UNIX, kSocketType, 0);
    const sockaddr_un address = SocketOf(process);
    if (connect(fd, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0) {
      return &connections_.emplace_back(Connection{fd, process});
    }
    close(fd);
    return nullptr;
  }

  // Returns how long it is until the next.
  Clock::duration RunDueJobs() {
    while (true) {
      std::unique_lock lock(mutex_);
      if (jobs_.empty()) return kTick;
      const Clock::duration left = jobs_.begin()->first - Clock::now();
      if (left > Clock::duration::zero()) return std::min<Clock::duration>(left, kTick);
      const Job job = std::move(jobs_.extract(jobs_.begin()).mapped());
      lock.unlock();
      job();
    }
  }

  void Turn() {
    const auto nap = std::chrono::ceil<std::chrono::milliseconds>(RunDueJobs());
    std::vector<pollfd> watched = {{doorbell_, POLLIN}, {listener_, POLLIN}};
    for (Connection& connection : connections_) {
      connection.Flush();
      const int16_t events = connection.output.empty() ? POLLIN : POLLIN | POLLOUT;
      watched.push_back({connection.fd, events});
    }
    poll(watched.data(), watched.size(), static_cast<int>(nap.count()));
    eventfd_t rings = 0;
    if (watched[0].revents != 0) eventfd_read(doorbell_, &rings);
    auto connection = connections_.begin();
    for (const pollfd& entry : std::span(watched).subspan(2)) {
      const bool open = (entry.revents & ~POLLOUT) == 0 || Receive(*connection);
      connection = open ? std::next(connection) : Close(connection);
    }
    if (watched[1].revents != 0) {
      connections_.push_back({accept4(listener_, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)});
    }
    const Clock::time_point now = Clock::now();
    GiveUp([now](const Waiting& waiting) { return waiting.deadline < now; }, std::nullopt);
  }

  bool Receive(Connection& connection) {
    const ssize_t size = recv(connection.fd, buffer_.data(), buffer_.size(), 0);
    if (size <= 0) return size < 0 && errno == EAGAIN;
    std::string_view rest = connection.input.append(buffer_.data(), size);
    for (Frame frame; rest.size() >= sizeof(frame);
         rest.remove_prefix(sizeof(frame) + frame.size_bytes)) {
      std::memcpy(&frame, rest.data(), sizeof(frame));
      if (rest.size() < sizeof(frame) + frame.size_bytes) break;
      Handle(connection, frame, std::string(rest.substr(sizeof(frame), frame.size_bytes)));
    }
    connection.input.erase(0, connection.input.size() - rest.size());
    return true;
  }

  void Handle(Connection& connection, const Frame& frame, std::string bytes) {
    if (connection.to_process == 0) {
      std::optional<Reply> reply = Serve(frame.request, bytes);
      if (reply) connection.Queue({.id = frame.id, .outcome = reply->outcome}, reply->bytes);
    } else if (const auto waiting = waiting_.extract(frame.id)) {
      waiting.mapped().done(Reply{frame.outcome, std::move(bytes)});
    }
  }

  // A device outlives a process, and answers for its queue pairs.
  std::list<Connection>::iterator Close(std::list<Connection>::iterator closed) {
    GiveUp([&](const Waiting& waiting) { return waiting.connection == &*closed; },
           Reply{Outcome::kNoSuchQueuePair});
    close(closed->fd);
    return connections_.erase(closed);
  }

  void GiveUp(const std::function<bool(const Waiting&)>& on, const std::optional<Reply>& reply) {
    std::erase_if(waiting_, [&](const auto& entry) {
      if (!on(entry.second)) return false;
      entry.second.done(reply);
      return true;
    });
  }

  const int listener_ = socket(AF_UNIX, kSocketType, 0);
  const int doorbell_ = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
  std::mutex mutex_;  // For the next two. The rest is the thread's alone.
  std::minstd_rand dice_{Random(UINT32_MAX)};
  std::multimap<Clock::time_point, Job> jobs_;
  std::list<Connection> connections_;
  std::map<uint64_t, Waiting> waiting_;
  uint64_t requests_sent_ = 0;
  std::array<char, 1U << 18U> buffer_ = {};
};

}  // namespace

void Transmit(const Request& request, std::string bytes, Clock::time_point start,
              Clock::duration patience, std::function<void(std::optional<Reply>)> done) {
  Wire::Get().At(start, [=, bytes = std::move(bytes), done = std::move(done)]() mutable {
    Wire::Get().Send(request, std::move(bytes), patience, std::move(done));
  });
}

std::optional<uint32_t> ClaimQueuePair(const Ip& gid, uint32_t limit) {
  Wire::Get();  // It must listen before anyone is sent here.
  for (Place place = {gid}; place.queue_pair < limit; ++place.queue_pair) {
    if (Claimed().contains(place) || !SetLock(OwnerAt(place), F_WRLCK)) continue;
    Claimed().insert(place);
    Store(OwnerAt(place), getpid());
    return place.queue_pair;
  }
  return std::nullopt;
}

void ReleaseQueuePair(const Place& place) {
  Store(OwnerAt(place), 0);
  SetLock(OwnerAt(place), F_UNLCK);
  Claimed().erase(place);
}

uint64_t CountReadBytes(const Ip& gid, uint64_t size_bytes) {
  const off_t entry = EntryAt(gid, 0);
  SetLock(entry, F_WRLCK, F_OFD_SETLKW);
  const uint64_t total = Load(entry) + size_bytes;
  Store(entry, total);
  SetLock(entry, F_UNLCK);
  return total;
}

}  // namespace rdmad::doubles::efa
